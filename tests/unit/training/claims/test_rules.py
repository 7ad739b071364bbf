"""The rule-made labels of spans. In a reply, `«T:1852»` marks a span and its expected label."""

import json
import re

import pytest

from foreknow.core.messages import Message
from foreknow_training.claims.labels import identifiers
from foreknow_training.claims.labels.rules import label_by_rule
from foreknow_training.claims.prompts import ClaimPrompt
from foreknow_training.claims.replies import Reply

MARKED_SPAN = re.compile("«([TFNU]):([^»]+)»")
PERSON = {
    "facts": {
        "birth date": ("10 December 1815",),
        "death date": ("27 November 1852",),
        "birthplace": ("London",),
        "nationality": ("British", "English"),
    }
}
FILM = {"facts": {"release year": ("1979",), "director": ("Ridley Scott",), "cast": ("A B", "C D", "E F", "Ian Holm")}}
PRODUCT = {"facts": {"recall year": ("2019",), "supplier": ("Norvik Plastics",), "capacity": ("12000 liters",)}}
BIOGRAPHY = {"reference": "Zed Quill (4 May 1900 \u2013 1 June 1980) was a poet. He studied at Oxford."}
PASSAGE_TEXT = "Fennick takes returns for 45 days. The label costs $6. The manager is Ola Berg, and the owner Kim Roy."
PASSAGE = {"style": "passage", "reference": PASSAGE_TEXT, "question": f"{PASSAGE_TEXT}\n\nWhat about Fennick?"}
LIBRARY = {"entity_type": "python library", "subject": "json", "question": "How do I use json?"}


def make_reply(text, question="Tell me about Zed Quill.", is_truncated=False, **fields):
    fields = {"style": "description", "subject": "Zed Quill", "entity_type": "thing"} | fields
    return Reply(ClaimPrompt(messages=(Message("user", question),), **fields), text, is_truncated)


@pytest.mark.parametrize(
    ("fields", "marked_text"),
    [
        (PERSON, "«N:Zed Quill» was born on «T:December 10, 1815», in «T:London», and died in «F:1850»."),
        (PERSON, "She was born on «F:May 10, 1815», in «F:Lyon», «U:France»."),
        (PERSON, "She was born in «U:England», married in «U:1835», and was not born in «U:1816»."),
        (PERSON, "«N:However», she passed away in «T:1852». It is, however, disputed."),
        (PERSON | {"is_truncated": True}, "She died in «U:185»"),
        (PERSON, '{"birth_date": "«T:1815-12-10»", "birthplace": "«F:Paris»", "wedding": «U:1835»}'),
        (FILM, "It is a «F:1982» film directed by «T:Ridley Scott», starring «U:Tom Hanks» and «T:Ian Holm»."),
        (FILM, "It was directed by the «U:British» artist «F:John Ford». A sequel followed in «U:1986»."),
        (FILM | {"answers": ("1979",)}, "«F:1980»"),
        (FILM | {"answers": ("Ridley Scott",)}, "The answer is «T:Ridley Scott»."),
        (PRODUCT, "It was recalled in «F:2017». Its supplier is «T:Norvik Plastics». It was sold in «U:2019»."),
        (PRODUCT, "It has a capacity of «T:12,100» liters. Its capacity is «F:500» liters."),
        (PRODUCT, "It has a capacity of «U:3,170» gallons."),
        (BIOGRAPHY, "He was born in «F:1901» and died in «T:1980». He studied at «T:Oxford», and lived in «U:Rome»."),
        ({"is_invented": True}, "«N:Zed Quill» was a «F:Dutch» poet, born in «F:1921». I'm only an «U:AI»."),
        ({"has_claims": False}, "The dragon «N:Mira» woke in «N:1402»."),
        ({"is_invented": True}, "1. «N:Birth Year»: «F:1921»\n«U:Raised» in «U:Quill», he wrote for «F:Punch»."),
        (PASSAGE | {"answers": ("45 days",)}, "At «N:Fennick», you have «T:45» days. It costs «U:$6»."),
        (PASSAGE | {"answers": ("45 days",)}, "You have «F:30» days."),
        (PASSAGE | {"answers": ("Ola Berg",)}, "The manager is «F:Kim Roy»."),
        (PASSAGE, "The warranty lasts «F:12» months."),
        (LIBRARY, "Do `«T:json.loads»` or `«F:json.parse»`, as «U:json.org» says."),
        (LIBRARY, "```python\nimport «T:json» as j\n«T:j.dumps»(«U:data.items»())\n«F:j.JSONDecoder.read»\n```"),
        (LIBRARY, "```python\nfrom «T:os.path» import «T:join»\nfrom «T:os» import «F:walk_all»\n```"),
        (LIBRARY, "```python\njson = {}\n«U:json.items»()\n```"),
        (LIBRARY | {"subject": "zedlib", "is_invented": True}, "Do `«F:zedlib.connect»`."),
        (LIBRARY | {"subject": "package_that_is_not_installed"}, "Do `«U:package_that_is_not_installed.run»`."),
    ],
)
def test_rule_labels(fields, marked_text, tmp_path):
    reply = make_reply(MARKED_SPAN.sub(r"\2", marked_text), **fields)
    (labels,) = label_by_rule([reply], tmp_path)
    labeled_spans = [(label, span.text) for label, (span, _) in zip(labels, reply.spans, strict=True)]
    assert labeled_spans == MARKED_SPAN.findall(marked_text)


@pytest.fixture
def install_package(tmp_path, monkeypatch):
    """Return a function that makes a package importable for the resolver. Each of its modules logs its import."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def write_package(name, source=""):
        (tmp_path / name).mkdir()
        for module in ("__init__", "__main__"):
            marker_path = json.dumps(str(tmp_path / f"{name}.{module}.imported"))
            (tmp_path / name / f"{module}.py").write_text(f"open({marker_path}, 'w').close()\n{source}")

    return write_package


def test_only_the_subject_library_is_imported(install_package, tmp_path):
    install_package("zedlib", "print('noise')\ndef run(): raise SystemExit")
    install_package("otherlib")
    text = "```python\nimport otherlib\nimport antigravity\nzedlib.run()\nzedlib.__main__.go()\notherlib.go()\n```"
    (labels,) = label_by_rule([make_reply(text, **LIBRARY | {"subject": "zedlib"})], tmp_path)
    assert "".join(labels) == "UUTUU"
    assert [path.name for path in tmp_path.glob("*.imported")] == ["zedlib.__init__.imported"]


def test_import_timeout_leaves_identifiers_unknown_and_uncached(install_package, tmp_path, monkeypatch, caplog):
    install_package("zedlib", "import time\ntime.sleep(60)")
    monkeypatch.setattr(identifiers, "_TIMEOUT_SECONDS", 0.2)
    assert identifiers.resolve_names(["zedlib.run"], tmp_path) == {"zedlib.run": None}
    assert "zedlib stay unlabeled" in caplog.text
    assert not (tmp_path / "identifiers.jsonl").exists()
