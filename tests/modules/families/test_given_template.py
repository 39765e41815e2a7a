"""`model.policy.chat_template`."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import yaml
from transformers import AutoProcessor, AutoTokenizer

from omni.app.commands import run
from omni.modules import OmniError, PolicySettings
from omni.modules.families.loading import load_family
from omni.modules.methods.export.side_files import write_side_files
from omni.modules.types.prompts import Message
from tests import models
from tests.helpers import encode, load_policy, question, read_jsonl, write_jsonl

FOR_TEXTS = (
    "{% for m in messages %}{{ '[' + m.role + '] ' + m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant] {% endif %}"
)
FOR_PARTS = FOR_TEXTS.replace("m.content", "m.content | map(attribute='text') | join")


def without_template(source):
    folder = shutil.copytree(source, Path("base"))
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def omni(line):
    return run(shlex.split(line))


@pytest.mark.parametrize("kind", ["llama", "idefics"])
def test_the_error_for_a_base_model_names_the_option(checkpoint, kind):
    with pytest.raises(OmniError, match=r"base has no chat template.*model\.policy\.chat_template"):
        load_family(without_template(checkpoint(kind)), PolicySettings())


def test_it_is_a_text_a_file_or_a_model(checkpoint):
    Path("mine.jinja").write_text(FOR_TEXTS)
    Path("older").mkdir()
    named = [{"name": "tool_use", "template": "{{ 1 }}"}, {"name": "default", "template": FOR_TEXTS}]
    Path("older/tokenizer_config.json").write_text(json.dumps({"chat_template": named}))
    for given in (FOR_TEXTS, "mine.jinja", Path("mine.jinja"), "older", "older/tokenizer_config.json"):
        assert PolicySettings(chat_template=given).chat_template == FOR_TEXTS
    assert PolicySettings(chat_template=checkpoint("llama")).chat_template == models.template("")


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ("", "is empty"),
        ("gone.jinja", "does not exist"),
        ("base", "base has no chat template"),
        ("base/config.json", "has no chat template"),
        ("base/model.safetensors", "cannot read"),
        ("no jinja at all", "is no file or folder"),
        ("{% for %}", "does not show how the assistant's turn ends.*TemplateSyntaxError"),
        (FOR_TEXTS.replace("eos_token", "'<|im_end|>'"), r"lacks <\|im_end\|>, and Omni adds no tokens.*eos_token"),
    ],
    ids=range(8),
)
def test_a_template_that_cannot_serve_is_refused(checkpoint, given, message):
    base = without_template(checkpoint("llama"))
    with pytest.raises(OmniError, match=f"model.policy.chat_template.*{message}"):
        load_family(base, PolicySettings(chat_template=given))


def test_other_special_tokens_that_the_tokenizer_lacks_get_a_warning(checkpoint, caplog):
    load_family(checkpoint("llama"), PolicySettings(chat_template=FOR_TEXTS))
    assert not caplog.text
    load_family(checkpoint("llama"), PolicySettings(chat_template=f"<|begin|>{FOR_TEXTS}"))
    assert "lacks <|begin|>" in caplog.text


@pytest.mark.parametrize(
    ("kind", "template", "marks"),
    [
        ("llama", FOR_TEXTS, ""),
        ("llama", FOR_PARTS, ""),
        ("idefics", FOR_TEXTS, "Picture 0:<image>"),
        ("idefics", FOR_TEXTS.replace("' + m.content + ", "' ~ m.content ~ "), "Picture 0:<image>"),
        ("qwen2.5-vl", FOR_TEXTS, "Picture 0:<|vision_start|><|image_pad|><|vision_end|>"),
        ("omni", FOR_TEXTS, "Picture 0:\n<image>\n"),
    ],
    ids=range(6),
)
def test_it_replaces_the_models_own_and_gets_turns_in_the_form_that_it_reads(checkpoint, kind, template, marks):
    policy = load_policy(checkpoint(kind), chat_template=template)
    encoded = encode(policy, question(bool(marks), text="Why?"))
    assert encoded.text == f"[user] {marks}Why?{policy.family.tokenizer.eos_token}[assistant] "
    assert encoded.is_media.any() == bool(marks)


def exported(family):
    Path("out").mkdir()
    write_side_files(family, Path("out"))
    return load_family("out", PolicySettings())


@pytest.mark.parametrize(
    ("kind", "template"),
    [
        ("llama", FOR_PARTS),
        ("idefics", "\n " + FOR_TEXTS.replace("' + m.content + ", "' ~ m.content ~ ")),
        ("llava", "  " + FOR_TEXTS),
        ("qwen2.5-vl", FOR_TEXTS),
        ("omni", FOR_TEXTS),
        ("omni", FOR_PARTS.replace("'text')", "'text', default='<image>')")),
    ],
    ids=range(6),
)
def test_an_export_renders_as_the_run_did(checkpoint, kind, template):
    family = load_family(checkpoint(kind), PolicySettings(chat_template=template))
    export = exported(family)
    images = [] if kind == "llama" else [part for part in question(1)[-1].parts if not isinstance(part, str)]
    for parts in (["Why?"], [*images, "Why?"], [*images, *images, "Why?"], [*images, *images], ["A", *images, "B"]):
        messages = [Message("system", ("Be kind.",)), Message("user", tuple(parts))]
        assert export.render(messages) == family.render(messages)

    # Other libraries give either form.
    raw = family.tokenizer.apply_chat_template
    text = {"role": "user", "content": "Why?"}
    parts = {"role": "user", "content": [{"type": "text", "text": "Why?"}]}
    expected = raw([parts if "map(" in template else text], tokenize=False)
    assert export.apply_template([text]) == export.apply_template([parts]) == expected


@pytest.mark.parametrize(
    ("kind", "template"), [("llama", FOR_TEXTS), ("llava", models.template("<image>"))], ids=range(2)
)
def test_a_template_that_reads_the_models_turns_is_exported_as_it_is(checkpoint, kind, template):
    exported(load_family(checkpoint(kind), PolicySettings(chat_template=template)))
    assert Path("out/chat_template.jinja").read_text() == template


def test_a_run_keeps_the_text_and_its_export_stops_at_the_templates_own_end(checkpoint, capsys):
    """<end_of_utterance> is no end-of-sequence token of this model."""
    base = without_template(checkpoint("idefics"))
    Path(base, "chat_template.json").write_text(json.dumps({"chat_template": "{{ 'an earlier one' }}"}))
    template = FOR_TEXTS.replace("eos_token", "'<end_of_utterance>'")
    Path("mine.jinja").write_text(template)
    write_jsonl("rows.jsonl", [{"question": f"{n} + 1?", "answer": str(n + 1)} for n in range(4)])
    options = f"-c tiny.yaml --model.name_or_path {base} --model.policy.chat_template mine.jinja --method sft"
    options += " --data.train rows.jsonl --data.val_fraction 0 --data.prompts_per_step 2"
    assert omni(f"check {options}") == 0
    assert omni(f"fit {options} --trainer.max_steps 1 --trainer.default_root_dir run") == 0
    assert read_jsonl("run/metrics.jsonl")[0]["train/response_length"] == 2
    Path("mine.jinja").unlink()
    assert omni(f"fit {options} --trainer.max_steps 2 --trainer.default_root_dir run") == 1
    assert "omni fit --config RUN/config.yaml" in capsys.readouterr().err
    assert omni("fit --config run/config.yaml --trainer.max_steps 2") == 0
    assert yaml.safe_load(Path("run/config.yaml").read_text())["model"]["policy"]["chat_template"] == template

    assert omni("export run model") == 0
    tokenizer = AutoTokenizer.from_pretrained("model")
    assert AutoProcessor.from_pretrained("model").chat_template == tokenizer.chat_template
    assert tokenizer.chat_template.endswith(template)
    stops = json.loads(Path("model/generation_config.json").read_text())["eos_token_id"]
    assert tokenizer.convert_ids_to_tokens(stops) == ["<end>", "<end_of_utterance>"]

    assert omni(f"eval run --against {checkpoint('llama')} --data.val rows.jsonl --max-new-tokens 1 --out out") == 0
    ours, theirs = (read_jsonl(f"{out}/predictions.jsonl")[0]["prompt"] for out in ("out", "out/against"))
    assert (ours[:7], theirs[:6]) == ("[user] ", "user: ")


@pytest.mark.parametrize(("opening", "expected"), [("", "[user]"), ("{{ enable_thinking }}", "True[user]")])
def test_a_variable_reaches_a_template_that_reads_it_and_others_say_nothing(checkpoint, caplog, opening, expected):
    settings = PolicySettings(chat_template=opening + FOR_PARTS, chat_template_kwargs={"enable_thinking": True})
    family = load_family(checkpoint("idefics"), settings)
    caplog.clear()
    assert family.render(question()).startswith(expected)
    assert not caplog.text
