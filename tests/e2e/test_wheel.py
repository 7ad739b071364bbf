"""The contents of the built wheel."""

import os
import subprocess
import sys
import zipfile

from tests.support.paths import REPOSITORY

DATA_FILES = """casual.jsonl changing.jsonl chat_scope.jsonl chat_wrappers.json claim_facts.csv claim_invented.csv
claim_requests.jsonl dolly_labels.csv everyday.jsonl example.csv false_premises.jsonl famous_facts.csv
famous_wordings.csv handbooks.jsonl invented.jsonl long_tail.jsonl passages.jsonl quiz.jsonl scope.jsonl
synonyms.txt unknowable.json wordings.json"""
PYPI_MAX_FILE_BYTES = 100 * 10**6
MODELS = sorted(path.name for path in (REPOSITORY / "probes").iterdir())
PROBES = "chat-scope claim fact grounded knows-fast knows recognition scope truth"
TEMPLATES = "claims head layers parts report study verdicts"
STATIC_FILES = """api.js chat-turn.js chat.css chat.js claims.js dom.js feedback.js format.js icon.svg index.html
playground.css playground.js question.js reply-text.js sources.js"""


def test_wheel_contains_loadable_probes_and_no_training_outputs(tmp_path):
    build_command = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, REPOSITORY]
    subprocess.run(build_command, check=True, capture_output=True)
    assert all(path.stat().st_size < PYPI_MAX_FILE_BYTES for path in tmp_path.iterdir())
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        member_names = [name for name in wheel.namelist() if ".dist-info/" not in name]
    assert {name.split("/")[0] for name in member_names} == {"foreknow", "foreknow_training"}
    # The bundled probes' data is public, and `calibrate` needs their row hashes to leave it out.
    hash_names = {name for name in member_names if "/.fitted-rows/" in name}
    assert len(hash_names) == len(list(REPOSITORY.glob("probes/*/.fitted-rows/*"))) > 0
    assert sorted(name for name in set(member_names) - hash_names if not name.endswith((".py", "py.typed"))) == [
        *(f"foreknow/bundled/{model}/{probe}.safetensors" for model in MODELS for probe in PROBES.split()),
        *(f"foreknow/server/static/{name}" for name in STATIC_FILES.split()),
        *(f"foreknow_training/data/{name}" for name in DATA_FILES.split()),
        *(f"foreknow_training/templates/{name}.html" for name in TEMPLATES.split()),
    ]
    code = "from foreknow.probe import bundled; models = bundled.list_bundled_models(); "
    code += "print(bundled.__file__, sum(len(model.load_probes(model.probe_paths)) for model in models))"
    environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=tmp_path, text=True)
    assert output.split() == [str(tmp_path / "site/foreknow/probe/bundled.py"), str(len(MODELS) * len(PROBES.split()))]
