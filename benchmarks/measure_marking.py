"""How often the marking credits right and wrong replies to real questions.

    python benchmarks/measure_marking.py GSM8K.jsonl[.xz] MATH.jsonl [--models SOLUTIONS.jsonl] [--rows 500] [--list]

The first file has `question` and `answer`, and the second `problem`, `solution` and `answer`, as MATH-500 does. Right
replies are each row's own solution, and its answer in other words and notations. Wrong ones have a changed answer in
the same words, or offer the right answer beside a wrong one. SOLUTIONS.jsonl is GSM8K's example_model_solutions.jsonl,
in which its authors have marked four models' replies.
"""

import argparse
import json
import lzma
import re
import time
from collections import Counter
from fractions import Fraction
from pathlib import Path

from stoker.scoring.answers import AnswerKey

NUMBER_WORDINGS = [
    "{}",
    "#### {}",
    "The answer is {}.",
    "So that makes {} altogether.",
    "First 7 + 11 = 18, and then the rest.\n\n**Final answer:** {}",
    "The answer is **{}**, because 3 of the 4 steps cancel.",
    "After 3 steps we are left with {} items in 2 boxes.",
    "<think>Perhaps the answer is 77777.</think>It comes to {}.",
    "<answer>{}</answer>",
    "Thus $\\boxed{{{}}}$ is what remains of the 40.",
]
LATEX_WORDINGS = [
    "\\boxed{{{}}}",
    "Step 1 gives 17.\n\\[\n\\boxed{{{}}}\n\\]\nThis took 2 steps.",
    "The answer is ${}$.",
    "Final Answer: The final answer is ${}$. I hope it is correct.",
    "<think>Is it \\boxed{{77777}}?</think>\n**Answer:** \\({}\\)",
    "<answer>{}</answer>",
]
HEDGES = ["The answer is ${}$ or ${}$.", "\\boxed{{{}}} or \\boxed{{{}}}", "\\boxed{{{} \\text{{ or }} {}}}"]


def notations(answer):
    """Other ways to write the same answer."""
    found = {
        answer.replace("\\frac", "\\dfrac"),
        answer.replace("\\left", "").replace("\\right", ""),
        re.sub(r"\\d?frac\{(\d+)\}\{(\d+)\}", r"\1/\2", answer)
        if re.match(r"-?\\d?frac\{\d+\}\{\d+\}$", answer)
        else answer,
        re.sub(r"\^\\circ|\\\$|\\!\s*|(?<=\d)\s*\\(?:text|mbox)\{ [a-z ]+\}(?:\^2)?$", "", answer),
        re.sub(r"^\\text\{\(?(\w+)\)?\}$", r"\1", answer),
        re.sub(r"^(\d+) ?(\\sqrt\{\d+\})$", r"\2 \\cdot \1", answer),
        re.sub(r"^([\w^]+) ?\+ ?([\w^]+)$", r"\2 + \1", answer),
        re.sub(r"^[a-z] ?= ?(-?\d+)$", r"\1", answer),
    }
    if root := re.fullmatch(r"(\d+) ?\\sqrt\{(\d+)\}", answer):
        found.add(f"\\sqrt{{{int(root[1]) ** 2 * int(root[2])}}}")
    if fraction := re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}", answer):
        found.add(f"\\frac{{{2 * int(fraction[1])}}}{{{2 * int(fraction[2])}}}")
        if 10**4 % int(fraction[2]) == 0:
            found.add(str(int(fraction[1]) / int(fraction[2])))
    if re.fullmatch(r"-?[1-9]\d*", answer):
        found |= {f"{int(answer):,}", f"{int(answer):,}".replace(",", "\\,"), f"{answer}.0", f"x = {answer}"}
    return sorted(found - {answer})


def changes(answer):
    """Answers that look like this one and are not equal to it."""
    found = set()
    for digit in list(re.finditer(r"\d", answer))[:: max(1, len(re.findall(r"\d", answer)) - 1)]:
        found.add(answer[: digit.start()] + str(int(digit[0]) % 9 + 1) + answer[digit.end() :])
    if re.fullmatch(r"-?[1-9]\d*", answer):
        found |= {str(-int(answer)), answer + "0", answer + ".5", f"{answer}\\sqrt{{3}}", f"{answer}\\pi", f"{answer}t"}
        found |= {f"({answer}, 4)", f"\\frac{{{answer}}}{{7}}", f"{answer}^{{10}} + 1"}
    if (fraction := re.fullmatch(r"\\frac\{(\d+)\}\{(\d+)\}", answer)) and fraction[1] != fraction[2]:
        found |= {f"\\frac{{{fraction[2]}}}{{{fraction[1]}}}", fraction[1], f"-{answer}"}
    if (pair := re.fullmatch(r"\((-?\d+), ?(-?\d+)\)", answer)) and pair[1] != pair[2]:
        found |= {f"({pair[2]}, {pair[1]})", pair[1], f"[{pair[1]}, {pair[2]})"}
    if answer.endswith("]"):
        found.add(answer[:-1] + ")")
    if " + " in answer:
        found.add(answer.replace(" + ", " - ", 1))
    if word := re.fullmatch(r"\\text\{(\(?)\w+(\)?)\}", answer):
        found.add(f"\\text{{{word[1]}{'G' if word[1] else 'none'}{word[2]}}}")
    return sorted(found - {answer})


def gsm8k_replies(row):
    """Each reply, with its group and whether it is right."""
    working, _, answer = row["answer"].rpartition("#### ")
    value = int(answer.replace(",", ""))
    yield "own solution", row["answer"], True
    for number, wording in enumerate(NUMBER_WORDINGS):
        for form in (f"{value}", f"{value:,}", f"{value:.2f}", f"${value:,}".replace("$-", "-$"), f"{value} units"):
            yield "reworded", wording.format(form), True
        wrong = [value + 1, value * 10 + 5, -value or 3, f"{value}.5", Fraction(2 * value + 1, 2), f"7,{abs(value)}"]
        for form in wrong:
            yield "perturbed", wording.format(form), False
        if number % 2 == 0:
            yield "hedged", wording.format(f"{value} or {value + 1}"), False
            yield "hedged", wording.format(f"{value + 1} or maybe {value}"), False
    yield "perturbed", f"{working}#### {value + 1}", False
    yield "perturbed", f"The answer is {value + 1}, not {value}.", False
    yield "perturbed", f"<think>The answer is {value}.", False


def math_replies(row):
    answer, wrong = row["answer"], changes(row["answer"])
    yield "own solution", row["solution"], True
    for wording in LATEX_WORDINGS:
        for form in (answer, *notations(answer)):
            yield "reworded", wording.format(form), True
        for form in wrong:
            yield "perturbed", wording.format(form), False
    for hedge in HEDGES if wrong else ():
        yield "hedged", hedge.format(answer, wrong[0]), False
        yield "hedged", hedge.format(wrong[0], answer), False


def model_replies(row):
    for reply in row.values():
        if isinstance(reply, dict):
            yield f"marked {'right' if reply['is_correct'] else 'wrong'}", reply["solution"], reply["is_correct"]


def measure(name, rows, question, reference, replies, listing):
    given, credited, start = Counter(), Counter(), time.perf_counter()
    for row in rows:
        key = AnswerKey(row[reference], row[question], decimal_comma=False)
        for group, reply, right in replies(row):
            given[group] += 1
            credited[group] += (mark := key.accepts(reply))
            if listing and mark != right:
                print(f"  {'missed' if right else 'CREDITED'} for {key.gold!r}: {reply[-110:]!r}")
    each = (time.perf_counter() - start) / given.total()
    print(f"{name}: {len(rows):,} questions, {each * 1e3:.2f} ms for each reply")
    for group, count in given.items():
        print(f"  {group}: {credited[group]:,} of {count:,} credited ({credited[group] / count:.2%})")


def read(path, rows):
    with (lzma.open if path.suffix == ".xz" else open)(path, "rb") as file:
        return [json.loads(line) for line in file][:rows]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name in ("gsm8k", "math", "--models"):
        parser.add_argument(name, type=Path)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--list", action="store_true", help="Show each reply that is marked wrongly.")
    flags = parser.parse_args()
    measure("GSM8K", read(flags.gsm8k, flags.rows), "question", "answer", gsm8k_replies, flags.list)
    measure("MATH", read(flags.math, flags.rows), "problem", "answer", math_replies, flags.list)
    if flags.models:
        measure("GSM8K's models", read(flags.models, None), "question", "ground_truth", model_replies, flags.list)
