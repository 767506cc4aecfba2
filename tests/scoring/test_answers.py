import re
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from stoker.scoring import verifier
from stoker.scoring.answers import AnswerKey, is_correct, uses_decimal_comma
from stoker.scoring.fewshot import TaskDataset
from stoker.scoring.settings import TaskSettings
from stoker.scoring.tasks import read_task
from stoker.training.methods.grpo.rewards import Reward
from support import write_rows

RIGHT = [
    ("She makes 9 * 2 = $18 a day.", "9 * 2 = <<9*2=18>>18\n#### 18"),
    ("#### 1,200\n\nQuestion: and 7?\n#### 7", "1200"),
    ("#### Step 1\nAdd them.\n#### Step 2\nThat gives 12.", "12"),
    ("#### 1. Add\nThat gives 12.", "12"),
    ("It lies on the Seine.\n#### Paris\n", "Paris"),
    ("It is 18.00.", "18"),
    ("The answer is -$5, after 3 days.", "-5"),
    ("The answer is 2 + 3 = 5", "5"),
    (r"so \boxed{\frac{1}{2}} of 8", "0.5"),
    (r"\boxed{x^{2}+1}", r"Expand it: $\boxed{x^{2}+1}$."),
    ("<think>maybe #### 3</think> <answer> 4 </answer>", "4"),
    ("about .5", "1/2"),
    (" the Eiffel Tower.\nNext question", ["Tour Eiffel", "Eiffel tower"]),
    ("I think the answer is: **Paris**", "Paris"),
    ("A", "a"),
    ("10+20=30\n30+4=34", "10+20=30\n30+4=34"),
    ("Roses are red\nViolets are blue", "Roses are red\nViolets are blue\n"),
    ("I get 34", "10+20=30\n30+4=34"),
    ("So she has 34.", "First 30.\nIn all she has 34 apples."),
    # Numbers in sentences, with units and scales.
    ("She picks 12 apples in 3 days.", "12"),
    ("The answer is 18 (9 times 2).", "18"),
    ("The answer is 18, not 19.", "18"),
    ("The answer is 18!", "18"),
    ("The answer is 17. Wait, no, it is 18.", "18"),
    (r"\boxed{17}. Actually, the answer is 18.", "18"),
    ("It costs $18/day.", "18"),
    ("Total:18", "18"),
    ("A: 18", "18"),
    ("9 times 2 = 18", "18"),
    ("To find the answer: add 3 and 4. Then 7 * 2 = 14.", "14"),
    ("It is negative 5 degrees.", "-5"),
    ("Eighteen.", "18"),
    ("答案是42。", "42"),
    ("72", "The total is 72 nails, altogether."),
    ("1 234 567", "1,234,567"),
    ("25%", "25"),
    ("25%", "0.25"),
    ("0.25", r"25\%"),
    ("That is $1.5 million.", "1500000"),
    (r"\boxed{6.02 \times 10^{23}}", "6.02e23"),
    ("5 centimetres", "5 cm"),
    ("It is 15 square cm.", r"15\mbox{ cm}^2"),
    ("90°", r"90^\circ"),
    ("0.3333333", "1/3"),
    ("1 4/5", r"1\frac{4}{5}"),
    ("x = 5", "5"),
    ("So it is 0.5 or 1/2.", "1/2"),
    ("It leaves at 3:45 pm.", "3:45 pm"),
    ("It adds up to 18.", "18"),
    ("So 20% of 90 = 18.", "18"),
    (r"\boxed{9 \times 2 = 18}", "18"),
    ("She has 18. Would you like 3 more examples?", "18"),
    (r"\boxed{10\text{ N}}", "10"),
    ("The answer is 12 volts.", "12 V"),
    ("It is -40°C.", "-40 degrees Celsius"),
    ("She runs 5 miles per day.", "5 miles"),
    ("The ratio is 3 : 4.", "3:4"),
    ("7", "seven"),
    ("الجواب هو ٤٢", "42"),
    ("４２个", "42"),
    ("x²", "x^2"),
    (r"\boxed{0.1\overline{6}}", "1/6"),
    (r"\boxed{\textbf{(B)}\ 12}", "12"),
    # Algebra.
    ("1+x", "x+1"),
    ("5", "x=5"),
    (r"\boxed{2^{10}}", "1024"),
    ("The side is 2√3.", r"\sqrt{12}"),
    ("The answer is sqrt(3)/3", r"\frac{1}{\sqrt3}"),
    ("So we get x^2 + 2x + 1.", "(x+1)^2"),
    (r"The area is $12\pi$ square units.", r"12 \pi"),
    ("x = -2 or x = 1", "1,-2"),
    ("x = -2 and x = 1", "1,-2"),
    (r"\boxed{-2} and \boxed{1}", "1,-2"),
    (r"\boxed{1+\sqrt{19}, 1-\sqrt{19}}", r"1 \pm \sqrt{19}"),
    ("{2, 1}", r"\{1,2\}"),
    ("The point is (1.5, -13).", r"\left( \frac{3}{2}, -13 \right)"),
    (r"\boxed{3 < x \le 4}", "(3,4]"),
    (r"\boxed{[-2, 7]}", r"x \in [-2,7]"),
    (r"\boxed{y = 3 + 2x}", "y = 2x + 3"),
    (r"\boxed{\begin{bmatrix} 0.2 \\ 3 \end{bmatrix}}", r"\begin{pmatrix} 1/5 \\ 3 \end{pmatrix}"),
    # Choices and words.
    ("B) Paris", "(B)"),
    ("So the answer is P.", "(P)"),
    ("A is too small, so I choose option C.", "C"),
    ("The answer is B because A is too small.", "B"),
    (r"\boxed{C}", r"\text{(C)}"),
    ("Yes, it is.", "yes"),
    ("Yes - it floats.", "yes"),
    ("答案是 B。", "B"),
    ("The answer is B. Wait, no, it is C.", "C"),
    ("The answer is Paris, because it lies on the Seine.", "Paris"),
    ("The answer is St. Louis. It lies on a river.", "St. Louis"),
    (r"\boxed{\text{Evelyn}}", "Evelyn"),
]
WRONG = [
    ("", "0"),
    ("18 or 19", "18"),
    ("-18", "18"),
    ("1.8", "18"),
    ("180", "18"),
    ("1/0", "1"),
    ("9" * 5000, "9"),
    ("Paris or London", "Paris"),
    ("the", "a"),
    ("x+1", "x-1"),
    (r"\boxed{17} and 18", "18"),
    # Hedges, denials and unfinished work.
    ("It is 17 or 18.", "18"),
    ("It is 17 apples, or maybe 18 apples.", "18"),
    ("It could be 17. Or 18.", "18"),
    ("The answer is 18 (or 19).", "18"),
    ("It is between 17 and 18.", "18"),
    ("It is one of 16, 17, 18.", "18"),
    (r"\boxed{17} \boxed{18}", "18"),
    (r"\boxed{18} or 19", "18"),
    ("It is not 18.", "18"),
    ("It is more than 18.", "18"),
    ("It is larger than 18.", "18"),
    ("at most 18", "18"),
    ("The answer is at least 18.", "18"),
    ("The answer is 18 at most.", "18"),
    (r"\boxed{18 \text{ at most}}", "18"),
    ("It is over 18.", "18"),
    ("It cannot be 18.", "18"),
    ("Is it 18?", "18"),
    ("It is 18. Or is it 19?", "18"),
    ("17 oder 18", "18"),
    ("It is neither 17 nor 18.", "18"),
    ("3 out of 4", "4"),
    ("一共有18万个。", "18"),
    ("答案不是18。", "18"),
    (r"\boxed{17 = 18}", "18"),
    ("The answer is $x = 17 = 18$.", "18"),
    ("The answer is 18. Wait, no, it is 19.", "18"),
    ("<think>It is 18.", "18"),
    ("<think>It is 18.</think>I cannot say.", "18"),
    (r"18 gives \boxed{18", "18"),
    ("12-7", "7"),
    ("18 times 2", "2"),
    ("1 8", "18"),
    (r"\boxed{2 ab}", "2"),
    (r"\boxed{12+34}", "46"),
    ("She picks 12 apples in 3 days.", "3"),
    # Another value that contains the right one.
    ("1,2,345", "2345"),
    ("5 million", "5"),
    ("2500%", "25"),
    ("0.25%", "0.25"),
    ("5 km", "5 cm"),
    ("5 km/h", "5 km"),
    ("5 ms", "5 m"),
    ("5 A", "5 V"),
    ("It takes 2 hours 30 minutes.", "30"),
    ("The ratio is 3 : 4.", "4"),
    ("5 May", "5 March"),
    ("0.33", "1/3"),
    (".0000673", ".0000672"),
    ("It is 2√3.", "3"),
    ("It is 2 pi.", "2"),
    ("It is 5 squared.", "5"),
    ("It is 2 and a half.", "2"),
    ("It is the square root of 5.", "5"),
    ("x > 5", "5"),
    (r"\boxed{2t}", "2"),
    (r"\boxed{2}", "2 m + 1"),
    (r"\boxed{52_9}", "52_8"),
    (r"\boxed{\frac{1}{2^{99}}}", r"\frac{1}{2^{100}}"),
    ("y = 5", "x=5"),
    # Order, brackets, and text that only looks like arithmetic.
    ("(4, 3)", "(3, 4)"),
    ("[3, 4]", "(3, 4]"),
    (r"\{3, 4\}", "(3, 4)"),
    ("3, 2, 1", "1, 2, 3"),
    ("[3, 2, 1]", "[1, 2, 3]"),
    ("1", "1,-2"),
    ("2020-05-01", "2020-01-05"),
    ("1:15", "3:45"),
    ("B1A2", "A1B2"),
    ("11", "Apollo 11"),
    ("Order 1000 was cancelled.", "Order 1000 has shipped."),
    # Choices and words.
    ("A or B", "A"),
    ("The answer is (A) or (B).", "B"),
    ("A cat did it.", "A"),
    ("The answer is not B.", "B"),
    ("A. Rome\nB. Paris", "A"),
    ("C++", "C"),
    ("Yes, or no", "yes"),
    ("vitamin", "vitamin A"),
    ("The answer is B. Wait, no, it is C.", "B"),
    ("The answer is Paris. No, wait, it is London.", "Paris"),
    ("Yes. Actually, no.", "yes"),
    ("call(first, second)", "call(first, a, second)"),
]


@pytest.mark.parametrize(("completion", "reference"), RIGHT)
def test_right_answers(completion, reference):
    assert is_correct(completion, reference)


@pytest.mark.parametrize(("completion", "reference"), WRONG)
def test_wrong_answers(completion, reference):
    assert not is_correct(completion, reference)


def test_a_pattern_alone_decides():
    pattern = re.compile(r"\[(\w+)\]")
    assert AnswerKey("no", pattern=pattern).answer_in("[no] [Yes] #### 3") == "yes"
    assert not is_correct("3", "3", pattern)
    assert is_correct("so [7]", "3+4 gives [7]", pattern)
    assert not is_correct("5", "3.5", re.compile(r"(\d+)"))


def test_the_records_show_a_number_in_its_own_form():
    key = AnswerKey("1234,5")
    assert [key.gold, *map(key.answer_in, ["$3.140", "2/4", "1,200.0"])] == ["1234.5", "3.14", "1/2", "1200"]


def test_the_question_settles_scales_and_order():
    assert AnswerKey("5", "How many million people live there?").accepts("5 million")
    assert AnswerKey("0.5", "What percentage is left?").accepts("0.5%")
    assert AnswerKey("1, 2, 3", "Find all roots, in any order.").accepts(r"\boxed{3, 2, 1}")
    assert not AnswerKey("1, 2, 3", "Sort 3, 2, 1.").accepts(r"\boxed{3, 2, 1}")


def test_a_limit_is_an_answer_only_to_a_question_that_asks_for_it():
    most, least = AnswerKey("18", "How many books can she buy?"), AnswerKey("18", "How many boxes does he need?")
    assert most.accepts("She can buy at most 18 books.") and not most.accepts("She can buy at least 18 books.")
    assert least.accepts("The answer is at least 18.") and not least.accepts("The answer is at most 18.")


def marks(task, replies):
    """Those of `stoker eval`, which must also be those of the built-in reward."""
    dataset, reward = TaskDataset(task, TaskSettings()), Reward("answer")
    prompts = [SimpleNamespace(text=each.message, fields={"answer": list(each.answers)}) for each in dataset.questions]
    reward.detect_number_format(prompts)
    found = [dataset.key(row).accepts(reply) for row, reply in enumerate(replies)]
    assert list(map(reward, prompts, replies)) == found
    return found


def test_a_task_is_marked_in_neither_direction_wrongly(tmp_path):
    wrong = [(r"\boxed{2\sqrt{3}}", "2"), (r"\boxed{3\pi}", "3"), (r"\boxed{\sqrt{5}}", "5"), (r"\boxed{2^{10}}", "2")]
    wrong += [(r"\boxed{(3, 4)}", "3")]
    right = [("Answer: 3 bags of 4 make 12.", "12"), ("The answer is B.", "(B)"), ("The answer is (B).", "B")]
    right += [(r"\boxed{10\,000}", "10000"), ("The total is 72 nails, altogether.", "72")]
    right += [("So the answer is (B). ", "(B)")]
    task = write_rows(tmp_path / "a.jsonl", [{"question": "Puzzle?", "answer": gold} for _, gold in wrong + right])
    assert marks(task, [reply for reply, _ in wrong + right]) == [False] * 5 + [True] * 6


def test_an_answer_of_two_lines_needs_both(tmp_path):
    reply = "Sorry to hear that.\nPlease hold the red button."
    golds = [
        "Never touch the red button; it erases the router.\nPlease hold the red button.",
        "Unplug it now: it is a fire risk.\nSorry to hear that.",
        "So sorry to hear that.\nPlease hold the red button.",
        "Sorry to hear that.\nUnplug it now.",
        reply.lower(),
    ]
    asked = {"role": "user", "content": "My router is broken."}
    rows = [{"messages": [asked, {"role": "assistant", "content": gold}]} for gold in golds]
    assert marks(write_rows(tmp_path / "a.jsonl", rows), [reply] * 5) == [False] * 4 + [True]


def test_a_file_with_decimal_commas(tmp_path):
    task = tmp_path / "a.csv"
    task.write_text("question;answer\nHalf of 2469?;1234,5\nHalf of 25?;12,5\nHalf of 10?;5\nHalf of 2,25?;1,125\n")
    assert marks(task, ["1234.5", "Es sind 12,5.", "5,0", "1.125"]) == [True] * 4
    assert marks(task, ["5", "5, 12", "1,5", "1125"]) == [False] * 4
    assert not uses_decimal_comma(["-2,1", r"\frac12"]) and not uses_decimal_comma(["1,200", "7"])
    assert not AnswerKey("-2,1", decimal_comma=False).accepts("-2.1")


def test_votes_go_to_values_and_not_to_spellings():
    replies = ["3", "3", "no idea", "no idea", r"\boxed{\sqrt{8}}", r"\boxed{2\sqrt2}", r"It is $2^{3/2}$.", "no idea"]
    assert AnswerKey("7").majority(replies) == r"\boxed{\sqrt{8}}"
    assert AnswerKey("7").majority(["no", "idea"]) == "no"


def test_a_reply_that_never_finishes_computing_is_wrong_on_any_thread(monkeypatch):
    monkeypatch.setattr(verifier, "SECONDS", 0.3)
    with ThreadPoolExecutor(1) as pool:
        assert not pool.submit(is_correct, r"\boxed{10^{10^{10}}}", "7").result()
        monkeypatch.undo()
        assert pool.submit(is_correct, r"\boxed{\sqrt{49}}", "7").result()


def test_a_reply_is_never_run_as_code(tmp_path):
    code = f"__import__('pathlib').Path('{tmp_path}/ran').touch()"
    for reply in (code, rf"\boxed{{{code}}}", rf"\boxed{{\text{{{code}}} + x}}", rf"\boxed{{\variable{{{code}}}}}"):
        assert not is_correct(reply, "x+1")
    assert not (tmp_path / "ran").exists()


@given(st.integers(-(10**12), 10**12), st.sampled_from(["{}", "{:,}", "{:.2f}", "It is {:,}.", "#### {} eggs"]))
def test_plain_numbers_compare_by_value_without_the_verifier(number, form):
    asked = verifier.equivalent.cache_info()
    assert is_correct(form.format(number), str(number))
    assert not is_correct(form.format(number + 1), str(number))
    assert verifier.equivalent.cache_info() == asked


PIECES = [*"0123456789.,/-$=#%()*! \n{}aB", "\\boxed{", "answer is ", "####", " or ", "apples", "<answer>", "</think>"]


@given(st.lists(st.sampled_from(PIECES)).map("".join))
def test_a_reference_is_its_own_right_answer(text):
    key = AnswerKey(text)
    assert key.accepts(text) or not text.strip()
    assert key.answer_in(text) != ""


def test_gsm8k_solutions_give_their_own_numbers(shared_data):
    for question in read_task(shared_data / "eval" / "gsm8k_test.jsonl.xz").questions:
        (solution,) = question.answers
        assert AnswerKey(solution).gold == solution.split("#### ")[1].replace(",", "")
