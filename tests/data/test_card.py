import json

from markdown_it import MarkdownIt

import stoker
from preparing import Prepared, gibberish, source
from stoker.data import Dataset
from support import run_cli

HOSTILE = "<script>x</script> | ``a`` [b](c) \x1b[2J\x9b\u2028\n\n# heading \\| ![i](j)"


def test_the_card_counts_what_happened_and_users_text_stays_text(tmp_path):
    texts = [HOSTILE, HOSTILE, "", *(gibberish(n, 10 * n) for n in range(1, 40))]
    done = Prepared(tmp_path, texts, tokenizer="bpe", vocab_size=600)
    (row,), lengths = done.card["sources"], sorted(map(len, done.data.train.documents()))
    assert (row["documents_read"], row["documents_kept"], row["bytes_read"]) == (42, 40, len("".join(texts).encode()))
    assert (row["train_tokens"], row["val_tokens"]) == (len(done.data.train), len(done.data.val))
    assert (done.card["lengths"]["0"], done.card["lengths"]["100"]) == (lengths[0], lengths[-1])
    sizes = [each[row["name"]] for each in done.card["bytes_per_token"].values()]
    assert len(sizes) > 1 and sizes == sorted(sizes)

    card = run_cli("show", done.result.path, "--card").stdout
    page = MarkdownIt("commonmark", {"html": True}).enable("table").render(card)
    assert "&lt;script&gt;x" in page and "exact duplicate" in page
    assert not any(markup in page for markup in ("<script", "<a ", "<img", "\x1b", "\x9b")) and page.count("<h1") == 1


def test_show_prints_a_line_for_each_document(tmp_path):
    done = Prepared(tmp_path, [HOSTILE, gibberish(0), HOSTILE])
    kept, dropped = (run_cli("show", done.result.path, *flag).stdout for flag in ([], ["--dropped"]))
    assert [json.loads(line)["text"] for line in kept.splitlines()] == [HOSTILE, gibberish(0)]
    assert json.loads(dropped).items() >= {"id": "2", "reason": "exact duplicate", "twin": "0", "text": HOSTILE}.items()
    assert all(line.isprintable() for line in kept.split("\n"))
    refusal = run_cli("show", tmp_path)
    assert refusal.returncode == 2 and "not prepared data" in refusal.stderr


def test_a_run_lends_its_tokenizer_and_shows_its_data(trained, story, tmp_path):
    text = story.read_text(encoding="utf-8")
    assert json.loads(run_cli("show", trained.path).stdout)["text"] == text
    stoker.prepare(source(tmp_path, "a", [text[:500], text[500:999]]), tmp_path / "data", tokenizer=trained.path)
    assert Dataset(tmp_path / "data").tokenizer.encode(text) == stoker.load(trained).tokenizer.encode(text)
