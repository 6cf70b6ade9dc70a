"""`--text` as JSON records."""

import json
import unicodedata

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from transformers import TokenizersBackend

from sparsemesh.trial import text, tokens
from sparsemesh.trial.text import read_text

WORDS = ["?", "<s>", "</s>", "user", "assistant", "Grüße", "yes", "tools", "call"]
TEMPLATE = (
    "<s> {{ 'tools' if tools }}{% for m in messages %}{{ raise_exception('no system') if m.role == 'system' }}"
    " {{ m.role }} {{ m.content }} {{ 'call' if 'tool_calls' in m }} </s>{% endfor %}"
)
CHAT = [{"role": "user", "content": "Grüße"}, {"role": "assistant", "content": "yes"}]
RECORDS = [{"text": "Grüße\u2028yes"}, {"messages": CHAT}]
LINES = "\n".join(json.dumps(each, ensure_ascii=False) for each in RECORDS)
EXPECTED = "<s> Grüße yes </s> <s> user Grüße </s> assistant yes </s>"


@pytest.fixture
def learned(tmp_path, monkeypatch):
    words = Tokenizer(models.WordLevel({word: at for at, word in enumerate(WORDS)}, "?"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    words.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    tokenizer = TokenizersBackend(tokenizer_object=words, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE)
    monkeypatch.setattr(tokens, "_tokenizer", lambda name: tokenizer)

    def learned(content, name="data.jsonl", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding))
        return " ".join(WORDS[each] for each in tokens.tokenize("model", read_text(tmp_path / name), 99)[0])

    return learned


def test_records_give_their_words_and_none_of_the_syntax_however_they_were_saved(learned):
    exported = [{"id": 1, "text": None, "messages": None} | each for each in (*RECORDS, {"text": ""}, {})]
    parts = [each | {"content": [{"type": "text", "text": each["content"]}], "tool_calls": None} for each in CHAT]
    forms = [
        (LINES,),
        (LINES.replace("\n", "\r\n\r\n") + "\r\n", "DATA.JSONL", "utf-16"),
        (LINES, "data.jsonl.txt", "utf-8-sig"),
        (json.dumps(RECORDS, indent=2), "data.json"),
        ("\n".join(json.dumps(each, indent=2) for each in exported),),
        (json.dumps(json.loads(unicodedata.normalize("NFD", json.dumps(RECORDS, ensure_ascii=False)))),),
        (json.dumps([RECORDS[0], {"messages": parts}]),),
    ]
    assert [learned(*form) for form in forms] == [EXPECTED] * len(forms)


def test_tools_and_their_calls_reach_the_template(learned):
    record = {"messages": [{"role": "assistant", "tool_calls": [{"type": "function"}]}], "tools": [{"name": "f"}]}
    assert learned(json.dumps(record)) == "<s> tools assistant call </s>"


def test_a_bad_record_is_named_with_its_line(learned):
    mistakes = {
        '{"text": "cut': "is not JSON",
        "{'text': 'yes'}": "is not JSON .*double quotes at column 2",
        '{"text": "yes"\n{"text": "yes"}': "is not JSON .* of line 4",
        '"yes"': "is not a JSON object",
        '{"prompt": "a", "completion": "b"}': 'has "prompt", "completion", but no "text"',
        '{"text": 5}': "text: .*string",
        '{"text": "\\ud83d"}': "half of a character",
        '{"messages": "[]"}': "messages: .*list",
        '{"messages": ["yes"]}': r"messages\[0\]: .*object",
        '{"messages": [{"role": "human", "content": "yes"}]}': r"messages\[0\].role: .*'user'.*, not 'human'",
        '{"messages": [{"role": "user", "text": "yes"}]}': r"messages\[0\].content: Field required",
        '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}': "no images",
        '{"messages": [{"role": "system", "content": "yes"}]}': r"template refuses it \(no system\)",
    }
    for line, cause in mistakes.items():
        with pytest.raises(ValueError, match=f"^--text: .*data.jsonl, line 3.*{cause}"):
            learned(f"{LINES}\n{line}")


def test_a_long_file_loses_only_the_record_that_is_cut(learned, monkeypatch):
    monkeypatch.setattr(text, "MOST_BYTES", len(LINES.encode()) + 9)
    assert learned(f"{LINES}\n{LINES}") == EXPECTED


def test_messages_need_a_template_and_other_text_stays_plain(tmp_path):
    (file := tmp_path / "notes").write_text(LINES, encoding="utf-8")
    with pytest.raises(ValueError, match=r"line 2 .* 'tiny' has no chat template"):
        tokens.tokenize("tiny", read_text(file), 256)
    file.write_text("[1] {braces} in prose")
    assert read_text(file) == "[1] {braces} in prose"
