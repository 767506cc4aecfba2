"""The README and docs/ against the real parser, settings and files. No command runs."""

import re
import shlex

import pytest
import typer

from stoker import config
from stoker.cli.commands import app
from stoker.config import Section
from stoker.engine import EngineSettings
from stoker.quantizer.api import parse_settings
from stoker.server.settings import ServerSettings
from stoker.training.settings import RunSettings, stack
from support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
FENCE = re.compile(r"^```(\w*)\n(.*?)^```$", re.M | re.S)
# The flags of `train` and its like that stand for a setting.
FLAGS = {name: f"train.{name}" for name in ("time", "tokens", "steps", "seed", "precision")}
FLAGS |= {name: f"data.{name}" for name in ("tokenizer", "vocab_size", "clean")}
FLAGS |= {"devices": "parallel.devices", "kernels": "kernels", "base": "base.model", "replay": "base.replay"}
FLAGS |= {"teacher": "distill.teacher", "reward": "reinforce.reward"}


class Serving(Section):
    engine: EngineSettings = EngineSettings()
    server: ServerSettings = ServerSettings()
    kernels: str = "auto"


KEYS = {*RunSettings.key_names(), *Serving.key_names()}
SECTIONS = {key.partition(".")[0] for key in KEYS}


def spans(text):
    return [" ".join(span.replace(r"\|", "|").split()) for span in re.findall(r"`([^`]+)`", FENCE.sub("", text))]


def shell_lines(text):
    """A line goes on after a backslash, and in a synopsis where the next one opens with a bracket."""
    blocks = [block for language, block in FENCE.findall(text) if language in ("", "sh", "bash")]
    return [line for block in blocks for line in re.sub(r"\\\n|\n +(?=\[)", " ", block).splitlines()]


def check_settings(name, options):
    assigned = dict(map(config.parse_assignment, options.get("assignments") or []))
    if plugins := options.get("plugins"):  # running them would register their parts for every later test
        assert all((ROOT / file).is_file() for file in plugins if file.startswith("examples/")), "no such plug-in"
        return
    if name == "quantize":
        parse_settings(options["method"], {key: options[key] for key in ("bits", "group") if options[key]})
    elif name in ("generate", "chat", "serve"):
        Serving.parse(config.nest(assigned))
    elif name in ("train", "prepare", "plan", "sweep", "bench"):
        preset = options.get("preset") or options.get("workload")
        if preset in ("generate", "quantized", "memory", "matmul", "attention", "scan", "WORKLOAD"):
            return
        flags = {key: options[flag] for flag, key in FLAGS.items() if options.get(flag) is not None}
        RunSettings.parse(stack([config.preset(preset) if preset else {}, config.nest(flags | assigned)]))


def check_command(line, whole):
    """A synopsis or a mention may leave out what is required, so it is held only to the names that it has."""
    found = re.search(r"(?:^|-m |&& |^\w+=\S+ )stoker ([a-z]+)\b(.*?)(?: \| [a-z].*| > .*|$)", line)
    if not found:
        return
    name, rest = found[1], found[2].partition(" #")[0]
    assert name in COMMANDS, f"there is no command {name}"
    command = COMMANDS[name]
    known = {flag for each in command.params for flag in [*each.opts, *each.secondary_opts]} | {"--help"}
    unknown = set(re.findall(r"(?<![\w-])--[a-z][\w-]*", rest)) - known
    assert name == "harness" or not unknown, f"{name} has no {unknown}"
    if re.search(r"\.\.\.|(?<!\S)\[|\bN\b", rest):
        return
    try:
        options = command.make_context(name, shlex.split(rest)).params
    except Exception as error:
        if whole or type(error).__name__ not in ("MissingParameter", "BadOptionUsage"):
            raise
        return
    if "torchrun" in line:  # it starts the ranks, and the line need not say how many
        options["devices"] = 32
    check_settings(name, options)


def check_mention(span):
    """Of a setting alone, whose value may need others beside it."""
    if found := re.fullmatch(r"(--set )?'?((\w+)\.[a-z_0-9.]+)=\S*", span):
        key = re.sub(r"(?<=\.options)\..*", "", found[2])  # a plug-in's options may have any name
        assert key in KEYS or key == "section.key" or not (found[1] or found[3] in SECTIONS), "no such key"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text(encoding="utf-8")), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def check_link(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    assert target.exists(), "no such file"
    assert not anchor or anchor in anchors(target), "no such heading"


def check_file(path):
    assert any((base / path).exists() for base in (ROOT, ROOT / "src/stoker")), "no such file"


def mistakes(page, text):
    checks = [(check_command, line, True) for line in shell_lines(text)]
    checks += [check for span in spans(text) for check in ((check_command, span, False), (check_mention, span))]
    checks += [(check_link, page, link) for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", FENCE.sub("", text))]
    checks += [
        (check_file, path)
        for path in re.findall(r"(?<![\w/.])((?:tests|benchmarks)/[\w/.]*\w|[a-z]+/[\w/]+\.py)", text)
    ]
    checks += [(compile, block, page.name, "exec") for language, block in FENCE.findall(text) if language == "python"]
    found = []
    for check, *arguments in checks:
        try:
            check(*arguments)
        except Exception as error:
            found.append(f"{next(each for each in arguments if isinstance(each, str))}: {error}")
    return found


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_commands_settings_links_and_scripts_exist(page):
    assert mistakes(page, page.read_text(encoding="utf-8")) == []


@pytest.mark.parametrize(
    "text",
    [
        "`stoker trian`",
        "`stoker eval --txt`",
        "`--set model.depth=3`",
        "`optimizer.rate=1`",
        "```sh\nstoker train a/ \\\n  --preset tiny\n```",
        "```sh\nstoker train a/ --out b --preset huge\n```",
        "```sh\nstoker train a/ --out b --time 5\n```",
        "```sh\ntorchrun -m stoker train a/ --out b --set parallel.zero=4  # a comment\n```",
        "```sh\nstoker serve a --set server.max_queue=many\n```",
        "```sh\nstoker quantize a --out b --method gtpq\n```",
        "```\nstoker show DATA [--card]\n    [--kept]\n```",
        "```python\nprint(\n```",
        "[a](docs/absent.md)",
        "[a](docs/guide/data.md#absent)",
        "`python tests/absent.py`",
    ],
)
def test_each_kind_of_mistake_is_found(text):
    assert len(mistakes(PAGES[0], text)) == 1
