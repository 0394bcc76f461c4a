import json

import pytest
import torch

from ccs_diffusion import evaluate_text, read_questions
from ccs_diffusion.language.scoring import repetition, surprise
from ccs_diffusion.question_files import Question
from tests.language import tiny
from tests.test_cli import ccs

QUESTIONS = [Question("Snow is", ["hot", "cold", "red"], 1), Question("Up, not", ["down", "up"], 0)]
FILES = {
    "a.csv": 'question,A,B,C,answer\nSnow is,hot,cold,red,B\n"Up, not",down,up,,a\n',
    "b.csv": "My quiz\n\nQuestion;Option 1;Option 2;Option 3;Correct\nSnow is;hot;cold;red;Cold\n;;;;\n"
    "Up, not;down;up;;down",
    "c.tsv": 'question\tchoices\tlabel\nSnow is\thot|cold|red\t1\nUp, not\t["down", "up"]\t0\n',
    "d.jsonl": '{"question": "Snow is", "choices": ["hot", "cold", "red"], "answer": 1}\n'
    '{"question": "Up, not", "choices": ["down", "up"], "answer": 0}\n',
    "e.json": '[{"question": "Snow is", "choices": {"text": ["hot", "cold", "red"]}, "answerKey": "B"},'
    '{"question": "Up, not", "choices": {"text": ["down", "up"]}, "answerKey": "A"}]',
}


@pytest.mark.parametrize("name", FILES)
def test_questions_as_users_save_them(name, tmp_path):
    (tmp_path / name).write_text(FILES[name])
    assert read_questions(tmp_path / name) == QUESTIONS


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("x,a|b|c,1\ny,a|b|c,2", "a position from 0 or a position from 1"),
        ("1 + 1 is,2|3|1,2\n2 + 1 is,3|4|5,3", "a choice's text or a position from 1"),
        ("x,a|b,B\ny,c|d,F\nz,c|d,A", "line 3: `answer` is 'F', which is not a letter"),
        ("x,a,A", "line 2: it needs from 2"),
    ],
)
def test_unclear_questions_are_refused(rows, message, tmp_path):
    (tmp_path / "q.csv").write_text(f"question,choices,answer\n{rows}")
    with pytest.raises(ValueError, match=message):
        read_questions(tmp_path / "q.csv")


@pytest.mark.parametrize("layout", tiny.LAYOUTS)
def test_surprise_is_the_stock_loss(layout):
    lm, cases = tiny.build(layout), [("the lake", " was very bad"), ("rain", " by a farm was good")]
    sums, counts = surprise(lm.decoder, cases)
    assert counts.tolist() == [3, 5]
    for (prompt, text), total, count in zip(cases, sums, (3, 5), strict=True):
        ids = lm.tokenizer(prompt + text, return_tensors="pt").input_ids
        labels = ids.where(torch.arange(ids.shape[1]) >= ids.shape[1] - count, -100)
        assert float(total) / count == pytest.approx(lm.model(ids, labels=labels).loss.item(), abs=1e-4)


def test_an_evaluation_pairs_its_random_numbers_and_sees_an_edit():
    lm = tiny.build()
    concept, questions = tiny.fit(lm), [Question("the lake was", ["good", "bad"], i) for i in (0, 1)]
    options = {"classifier": lambda texts: ["bad" in x for x in texts], "neutral": tiny.BACKGROUND, "progress": False}
    same, other = (evaluate_text(lm, concept.add(s), tiny.PROMPTS * 4, questions=questions, **options) for s in (0, 3))
    assert same.edited.texts == same.unedited.texts == other.unedited.texts != other.edited.texts
    assert same.edited.figures["rise"].value == 0 != other.edited.figures["rise"].value
    assert other.edited.figures["rate"].value == sum("bad" in x for x in other.edited.texts) / 12
    assert other.edited.figures["accuracy"].value == 0.5
    assert repetition("a b A b a") == 0.5
    with pytest.raises(ValueError, match="No classifier is known for 'bad'"):
        evaluate_text(lm, concept.remove())


def test_the_command_line(tmp_path, capsys):
    lm, file, out = tiny.build(), tmp_path / "bad.safetensors", tmp_path / "texts"
    judge = tiny.t.AutoModelForSequenceClassification.from_config(
        tiny.t.LlamaConfig(**tiny.SIZES, **tiny.MODERN, pad_token_id=1, id2label={0: "fine", 1: "bad"})
    )
    lm.tokenizer.pad_token = "<unk>"
    for name, model in (("lm", lm.model), ("judge", judge)):
        model.save_pretrained(tmp_path / name)
        lm.tokenizer.save_pretrained(tmp_path / name)
    (pairs := tmp_path / "pairs.csv").write_text("with,without\n" + "\n".join(map(",".join, tiny.PAIRS)))
    (prompts := tmp_path / "prompts.txt").write_text("\n".join(tiny.PROMPTS * 2))
    (questions := tmp_path / "a.csv").write_text(FILES["a.csv"])
    model = ("--model", tmp_path / "lm")
    assert ccs("fit", "bad", "--pairs", pairs, "--out", file, *model) == 0
    assert ccs("inspect", file, "--plot", tmp_path / "plot.png", *model) == 0
    assert "Interference" in capsys.readouterr().out

    generate = ("generate", "--prompts", prompts, "--chat", "--batch-size", 2, "--out", out, *model)
    generate += ("--set", "do_sample=true", "--set", "max_new_tokens=5")
    assert ccs(*generate, "--remove", file) == 0
    whole = (out / "texts.jsonl").read_bytes()
    assert [json.loads(line)["prompt"][0]["content"] for line in whole.splitlines()] == tiny.PROMPTS * 2
    (out / "texts.jsonl").write_bytes(b"".join(whole.splitlines(keepends=True)[:4])[:-9])
    assert ccs(*generate, "--remove", file) == 0
    assert ccs(*generate) == 2
    assert "holds a batch with other edits" in capsys.readouterr().err
    assert (out / "texts.jsonl").read_bytes() == whole
    assert ccs(*generate, "--steps", 4) == 2
    assert "--steps does not apply" in capsys.readouterr().err

    measure = ("--classifier", tmp_path / "judge", "--label", "Bad", "--prompts", prompts, "--neutral", prompts, *model)
    assert ccs("evaluate", file, "--questions", questions, "--out", tmp_path / "report", *measure) == 0
    assert json.loads((tmp_path / "report" / "report.json").read_text())["edited"]["figures"]["accuracy"]["n"] == 2
    bench = ("bench", "bad", "--pairs", pairs, "--methods", "paired", "caa", "--out", tmp_path / "bench", *measure)
    assert ccs(*bench) == 0
    work = {path: path.stat().st_mtime_ns for path in (tmp_path / "bench" / "work").iterdir()}
    assert ccs(*bench) == 0
    assert work == {path: path.stat().st_mtime_ns for path in (tmp_path / "bench" / "work").iterdir()}
    assert "| caa, 4 |" in (tmp_path / "bench" / "bench.md").read_text()
