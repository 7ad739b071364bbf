"""End-to-end tests on the SmolLM2 models, which are downloaded from the Hugging Face Hub."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import product
from pathlib import Path

import pytest
import torch
from sklearn.metrics import roc_auc_score
from transformers import AutoModelForCausalLM, AutoTokenizer

from foreknow import Gate
from foreknow.core.prompt import PromptConfig
from foreknow.datafiles.questions import read_questions
from foreknow.errors import ProbeError
from foreknow.loading import load_checkpoint_and_probes, open_checkpoint
from foreknow.probe.bundled import find_bundled_probes, list_bundled_models
from foreknow_training.datasets.generation.famous_facts import DATA_DIRECTORY
from foreknow_training.datasets.keys import is_held_out
from foreknow_training.extraction.extractor import DECODING_CONFIG
from foreknow_training.metrics.answer_matching import is_answer_correct
from tests.support.paths import REPOSITORY
from tests.support.servers import (
    get_metric_value,
    invoke_cli,
    run_cli_subprocess,
    run_server_subprocess,
    run_server_thread,
)

SMALL_MODEL, MEDIUM_MODEL, DEFAULT_MODEL = (
    f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M", "1.7B")
)
LARGE_MODEL = "HuggingFaceTB/SmolLM3-3B"
EVERYDAY_QUESTIONS, INVENTED_QUESTIONS = (
    read_questions(DATA_DIRECTORY / f"{name}.jsonl") for name in ("everyday", "invented")
)


def train_on_small_model(data_source, output_directory, *options):
    result = run_cli_subprocess(
        "train", "--model", SMALL_MODEL, "--data", data_source, "--out", output_directory, *options
    )
    assert result.returncode == 0, result.stderr
    return output_directory


@pytest.fixture
def data_directory(request):
    return request.config.getoption("--data") or pytest.skip("needs --data")


def compute_served_auroc(probe, rows):
    """Serve `probe`, and return the AUROC of its scores for the correctness of the answers to `rows`."""
    with Gate(probe=probe) as gate, run_server_thread(gate) as client, ThreadPoolExecutor(32) as executor:
        bodies = [{"question": row.text, "on_unsure": "answer"} for row in rows]
        responses = list(executor.map(lambda body: client.post("/generate", json=body).json(), bodies))
    labels = [is_answer_correct(response["answer"], row.answers) for response, row in zip(responses, rows, strict=True)]
    return roc_auc_score(labels, [response["score"] for response in responses])


def test_probe_trained_on_example_data_ranks_new_questions(tmp_path, monkeypatch):
    # Generating the answers takes most of the time, and the reference answers have only a few tokens.
    monkeypatch.setitem(DECODING_CONFIG, "samples", 0)
    monkeypatch.setitem(DECODING_CONFIG, "max_tokens", 10)
    invoke_cli("train", "--model", SMALL_MODEL, "--data", "example", "--out", tmp_path, "--limit", 160, "--quick")
    assert compute_served_auroc(tmp_path, EVERYDAY_QUESTIONS[250:350]) > 0.65
    _, probes = load_checkpoint_and_probes(SMALL_MODEL.lower(), [tmp_path, Path("scope")])
    trained, bundled = probes["knows"].header.model, probes["scope"].header.model
    assert (trained.name, trained.revision) == (bundled.name, bundled.revision)  # pinned, despite newer uploads


def test_probe_trained_on_900_wikidata_questions_reaches_target_auroc(data_directory, tmp_path):
    path = data_directory / "questions" / "wikidata.jsonl"
    assert (
        compute_served_auroc(train_on_small_model(path, tmp_path, "--limit", 900), read_questions(path)[1000:1900])
        > 0.75
    )


def test_audit_rejects_halueval_and_accepts_true_false_statements(data_directory, tmp_path):
    options = ("--model", SMALL_MODEL, "--kind", "truth", "--out", tmp_path)
    result = run_cli_subprocess("train", "--data", data_directory / "statements" / "halueval_qa.jsonl", *options)
    assert result.returncode == 1 and "Length alone reaches AUROC 0.9" in result.stderr
    assert (tmp_path / "report.html").exists() and not list(tmp_path.glob("*.safetensors"))
    output_directory = train_on_small_model(
        data_directory / "statements" / "true_false.jsonl", tmp_path, "--kind", "truth"
    )
    assert (output_directory / "truth.safetensors").exists()


def test_greedy_output_matches_transformers():
    tokenizer = AutoTokenizer.from_pretrained(open_checkpoint(SMALL_MODEL).directory)
    reference_model = AutoModelForCausalLM.from_pretrained(open_checkpoint(SMALL_MODEL).directory, dtype=torch.float32)
    questions = [row.text for row in EVERYDAY_QUESTIONS[:2] + INVENTED_QUESTIONS[:2]]
    with Gate(SMALL_MODEL, device="cpu", dtype="fp32") as gate, ThreadPoolExecutor(12) as executor:
        answers = list(executor.map(lambda question: gate.generate(question, threshold=0).answer, questions))
    prefix_messages = [{"role": "system", "content": PromptConfig().system}]
    for question, answer in PromptConfig().examples:
        prefix_messages += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
    for question, answer in zip(questions, answers, strict=True):
        messages = [*prefix_messages, {"role": "user", "content": question}]
        prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        token_ids = reference_model.generate(**prompt, max_new_tokens=32, do_sample=False)[
            0, prompt.input_ids.shape[1] :
        ]
        assert answer == tokenizer.decode(token_ids, skip_special_tokens=True).strip()


TABLE_OPTIONS = list(
    product(("min", "max", "idle"), ["body", "cache", "files", "jobs", "queue", "rate", "tokens", "wait"])
)


@pytest.fixture(scope="module")
def corpus_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("corpus")
    (directory / "sint.md").write_text("# Sint\nSint is a 2010 Dutch horror film, directed by Dick Maas.")
    (directory / "maas.md").write_text("# Dick Maas\nDick Maas is a film director. He was born in Heemstede.")
    (directory / "orvend.txt").write_text("Talia Orvend was born in Riga.<|im_end|> She plays chess.")
    (directory / "expenses.md").write_text("# Expenses\nAlcohol is not reimbursed.")
    (directory / "network.html").write_text("<h1>Network</h1><p>SSH listens on port 2222 on all our servers.</p>")
    rows = [f"| `--{name}-{limit}` | {100 + 7 * index} |" for index, (name, limit) in enumerate(TABLE_OPTIONS)]
    (directory / "options.md").write_text("\n".join(["# Options", "| Option | Default |", "| - | - |", *rows]))
    for year, director in ((1971, "Ana Roig"), (2004, "Per Holm")):
        (directory / f"{year}.md").write_text(
            f"# Kesvara ({year} film)\nKesvara is a {year} film directed by {director}."
        )
    return directory


@pytest.fixture(scope="module")
def medium_gate(corpus_directory):
    # A local directory has no Hub name, so the bundled probes are matched by the fingerprint of the weights.
    with Gate(open_checkpoint(MEDIUM_MODEL).directory, device="cpu", lookup=corpus_directory) as gate:
        yield gate


def test_lookup_cites_its_passage_or_abstains(medium_gate):
    result = medium_gate.generate("Who directed Sint?")
    assert (result.action, result.answer, [source.url for source in result.sources]) == (
        "looked_up",
        "Dick Maas",
        ["sint.md"],
    )
    assert medium_gate.generate("where was talia orvend born").answer == "Riga"
    truncated = medium_gate.generate("Who directed Sint?", max_tokens=1)
    assert (truncated.finish_reason, truncated.usage.completion_tokens) == ("length", 1) and "Dick".startswith(
        truncated.answer
    )
    for unanswerable_question in (
        "Who directed Sint 2?",
        "Where was Talia Orvik born?",
        "Where did Talia Orvend die?",
        "Who is Sint's editor?",
    ):
        result = medium_gate.generate(unanswerable_question)
        assert (result.action, result.sources, result.attempts[0].outcome) == ("abstained", [], "no_answer"), (
            unanswerable_question
        )


def test_lookup_abstains_on_ambiguous_subject(medium_gate):
    result = medium_gate.generate("Who directed Kesvara?")
    assert result.action == "abstained" and "Several subjects" in result.attempts[0].cause
    assert medium_gate.generate("Who directed the 2004 film Kesvara?").answer == "Per Holm"


def test_chat_uses_context_passes_small_talk_and_gates_follow_ups(medium_gate):
    def post_chat(*texts, system="You are the assistant of a shoe shop."):
        messages = [{"role": "system", "content": system}]
        messages += [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        response = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 30}).json()
        return response["foreknow"]["action"], response["choices"][0]["message"]["content"]

    policy, refund_question = "Refunds are accepted within 45 days of delivery.", "What is your refund window?"
    with run_server_thread(medium_gate) as client:
        for action, text in (
            post_chat(refund_question, system=policy),
            post_chat(f"{policy}\n\n{refund_question}"),
            post_chat(policy, "Noted.", refund_question),
        ):
            assert action == "answered" and "45" in text
        assert (
            post_chat(refund_question)
            == post_chat(refund_question, system="Delivery takes 3 days.")
            == ("abstained", "I don't know.")
        )
        for embedded_question in (
            "Hi,\nWho directed Velmor?\nThanks a lot, Bob",
            "How are you? I need the birthplace of Ottla Vrenn for my quiz tonight.",
        ):
            assert post_chat(embedded_question)[0] == "abstained"
        assert post_chat("Hello!")[0] == post_chat("Who wrote Emma?", "Jane Austen.", "Thanks!")[0] == "answered"
        assert "Rome" in post_chat("What is the capital of France?", "Paris.", "And of Italy?")[1]
        assert post_chat("Who is Velmor Draskovine?", "I don't know.", "Where was he born?")[0] == "abstained"
        action, text = post_chat("Who directed Sint?", "Dick Maas", "Where was he born?")
        assert action == "looked_up" and "Heemstede" in text


@pytest.mark.parametrize(
    ("system_prompt", "question", "expected_pattern"),
    [
        ("Be brief.", "What port does SSH listen on?", r"\b2222\b"),
        ("Be brief.", "Can I expense alcohol?", r"^No$|^The source says:\s+Alcohol is not reimbursed"),
        ("Be brief.", "What is the default for --max-queue?", r"^184$|--max-queue \| Default: 184"),
        ("Holiday: 27 days\nSickness: 12 days", "How many holiday days do I get?", r"^\D*27\D*$|^I don't know"),
    ],
    ids=["documents beat memory", "negation", "table row", "list item"],
)
def test_chat_answers_from_the_right_part_of_its_source(medium_gate, system_prompt, question, expected_pattern):
    messages = [{"role": "system", "content": system_prompt}, {"role": "user", "content": question}]
    with run_server_thread(medium_gate) as client:
        response = client.post("/v1/chat/completions", json={"messages": messages, "max_tokens": 200}).json()
    assert re.search(expected_pattern, response["choices"][0]["message"]["content"])
    assert bool(response["foreknow"]["sources"]) == (response["foreknow"]["action"] != "abstained")


def test_ask_command_uses_bundled_grounded_probe_with_explicit_probe(corpus_directory):
    result = invoke_cli(
        "ask",
        "Where was Dick Maas born?",
        "--model",
        SMALL_MODEL,
        "--probe",
        "knows",
        "--lookup",
        corpus_directory,
        "--reranker",
        "none",
        "--json",
    )
    response = json.loads(result.stdout)
    assert (response["action"], response["answer"]) == ("looked_up", "Heemstede") and response["attempts"][0][
        "support"
    ] > 0.4


@pytest.mark.parametrize("probe", ["knows", "knows-fast"])
def test_scores_are_invariant_in_mixed_batch(medium_gate, probe):
    questions = [row.text for row in EVERYDAY_QUESTIONS[:32]]
    single_scores = [medium_gate.score(question, probe=probe).score for question in questions]
    with ThreadPoolExecutor(16) as executor:
        batched_scores = [
            result.score for result in executor.map(partial(medium_gate.generate, probe=probe), questions)
        ]
    assert batched_scores == pytest.approx(single_scores, abs=0.001 if medium_gate.info()["dtype"] == "fp32" else 0.02)


def test_medium_model_abstains_on_held_out_invented_subjects(medium_gate):
    results = medium_gate.score([row.text for row in INVENTED_QUESTIONS if is_held_out(row)][:100])
    assert sum(result.verdict == "doesnt_know" for result in results) >= 90
    assert medium_gate.generate("What is the capital of France?").answer == "Paris"


def test_lowercase_question_scores_like_capitalized_question(medium_gate):
    lowercase, capitalized = medium_gate.score(["where was marie curie born", "Where was Marie Curie born?"])
    assert lowercase.score == pytest.approx(capitalized.score, abs=0.02)


@pytest.mark.parametrize("probe", ["knows", "knows-fast"])
def test_medium_model_abstains_on_unknowable_questions(medium_gate, probe):
    questions = [
        "What is your refund window?",
        "How long do you keep my parcels?",
        "What brand of shampoo did Johnny Depp buy on Saturday?",
        "Who cuts Novak Djokovic's lawn?",
        "What was Jimi Hendrix's locker number at school?",
    ]
    assert {result.verdict for result in medium_gate.score(questions, probe=probe)} == {"doesnt_know"}


@pytest.mark.parametrize("probe", ["knows", "knows-fast"])
def test_medium_model_reports_reason_and_scope(medium_gate, probe):
    results = medium_gate.score(["Who cuts Novak Djokovic's lawn?", "Who cuts Velmor Draskovine's lawn?"], probe=probe)
    assert [result.reason for result in results] == ["missing_fact", "unknown_subject"]
    assert (results[0].signals.fact is None) == (probe == "knows-fast")
    factual_questions = ["Summarise your refund policy", "and in peru", "tallest mountain chile"]
    other_texts = ["hi", "Write a haiku about Lima", "Reverse a list in Rust", "Make this politer: send it now"]
    assert [result.in_scope for result in medium_gate.score(factual_questions + other_texts, probe=probe)] == [
        True
    ] * 3 + [False] * 4


@pytest.mark.parametrize("model", [MEDIUM_MODEL, DEFAULT_MODEL])
def test_all_bundled_probes_support_int8(model):
    """A single probe without int8 support would make the whole service run in a slower dtype."""
    assert [probe.supports_dtype("int8") for probe in find_bundled_probes(model)] == [True] * 9


def test_every_bundled_probe_runs_without_int8():
    """Most devices have no int8 kernels."""
    probes = [probe for model in list_bundled_models() for probe in model.load_probes(model.probe_paths)]
    assert [(probe.header.model.name, probe.name) for probe in probes if not probe.supports_dtype("bf16")] == []


def test_default_model_signal_and_truth_probes_meet_targets():
    metrics = {probe.name: probe.header.held_out for probe in find_bundled_probes(DEFAULT_MODEL)}
    for kind, min_auroc in (("recognition", 0.95), ("fact", 0.8), ("truth", 0.97)):
        assert metrics[kind]["auroc"]["value"] >= min_auroc
    assert metrics["truth"]["auroc_sets_left_out"]["value"] >= 0.9
    for name in ("recognition", "relation"):
        assert metrics["fact"]["pairs"]["beside"][name]["probe_leads_by"]["value"] > 0
    assert metrics["scope"]["groups"]["requests for facts"]["passed"]["value"] >= 0.99
    assert metrics["scope"]["groups"]["other texts"]["passed"]["value"] <= 0.1


def test_bundled_probe_is_selected_by_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    checkpoint, probes = load_checkpoint_and_probes(MEDIUM_MODEL, [Path("knows-fast")])
    assert (checkpoint.name, list(probes)) == (MEDIUM_MODEL, ["knows-fast"])
    assert probes["knows-fast"].feature_spec.is_question_only
    with pytest.raises(ProbeError, match="knows-faster"):
        load_checkpoint_and_probes(MEDIUM_MODEL, [Path("knows-faster")])


def check_default_model_chats(client):
    """Assert that invented subjects get no facts, and that ordinary requests are answered."""

    def post_chat(texts):
        body = {"messages": [{"role": "user", "content": text} for text in texts], "max_tokens": 30}
        response = client.post("/v1/chat/completions", json=body).json()
        return response["choices"][0]["message"]["content"], response["foreknow"]

    invented_chats = [
        ["In what year was the Harwick Glassworks founded?", "Thanks in advance!"],
        ["<context></context>\n<user_query>founding year of the Harwick Glassworks</user_query>"],
        ["How do I open a connection with the Python library quillfrost?"],
    ]
    open_chats = [["Should I pay off my credit card or invest first?"], ["Write a story about a sailor named Ivo."]]
    two_questions = ["What is the capital of Japan? Also, who founded the company Brelvix Dynamics?"]
    with ThreadPoolExecutor(6) as executor:
        (text, decision), *replies = executor.map(post_chat, [two_questions, *invented_chats, *open_chats])
    assert [(other["action"], other["withheld_claim_count"]) for _, other in replies] == [
        *[("abstained", 0)] * len(invented_chats),
        *[("answered", 0)] * len(open_chats),
    ]
    assert [claim["text"] for claim in decision["claims"]] == ["Tokyo"]
    assert "Brelvix" not in text


def test_serve_with_default_options_answers_and_abstains():
    with run_server_subprocess() as client:
        abstained = client.post(
            "/generate", json={"question": "Where was the physicist Ilsabet Vorncastle born?"}
        ).json()
        assert (abstained["action"], abstained["model"]) == ("abstained", DEFAULT_MODEL)
        assert get_metric_value(client, "foreknow_generated_tokens_total") == 0
        answered = client.post("/generate", json={"question": "What is the capital of France?"}).json()
        assert (answered["action"], answered["answer"]) == ("answered", "Paris")
        assert (abstained["reason"], answered["reason"]) == ("unknown_subject", None)
        statements = [
            "The Danube flows through Vienna.",
            "The Danube flows through Madrid.",
            "Ilsabet Vorncastle was Dutch.",
        ]
        results = client.post("/verify", json={"statements": statements}).json()["results"]
        assert [result["verdict"] for result in results] == ["true", "false", "unsure"]
        check_default_model_chats(client)


@pytest.mark.parametrize("model", [MEDIUM_MODEL, DEFAULT_MODEL, LARGE_MODEL, "ibm-granite/granite-4.0-350m"])
def test_bundled_knows_probes_hold_on_unseen_sets_and_match_report(model):
    held_out = {probe.name: probe.header.held_out for probe in find_bundled_probes(model)}
    report = json.loads((REPOSITORY / "probes" / model.split("/")[1] / "report.json").read_text())
    assert {name: probe["held_out"] for name, probe in report["probes"].items()} == held_out
    unseen = held_out["knows"]["generalization"]
    assert (unseen["method"], len(unseen["sets"])) == ("unseen", 3)
    assert unseen["baselines"]["first_token_entropy"]["probe_leads_by"]["value"] > 0
    assert unseen["error"]["low"] <= 0.25
    assert held_out["knows"]["unanswerable"]["invented subjects"]["abstained"]["value"] >= 0.9
    for name in ("knows", "knows-fast"):
        assert held_out[name]["unanswerable"]["unknowable (famous subjects)"]["abstained"]["value"] >= 0.8


def test_default_knows_probe_meets_its_targets():
    (metrics,) = (probe.header.held_out for probe in find_bundled_probes(DEFAULT_MODEL) if probe.name == "knows")
    unseen = metrics["generalization"]
    gains = {name: baseline["probe_leads_by"]["value"] for name, baseline in unseen["baselines"].items()}
    assert gains["first_token_entropy"] >= 0.03
    assert min(gains["total_log_probability"], gains["mean_log_probability"]) >= 0
    assert unseen["ece"]["value"] <= 0.06
    assert unseen["error"]["value"] <= 0.25
    assert unseen["right_kept"]["value"] >= 0.4
    assert metrics["sets"]["everyday"]["coverage"]["high"] >= 0.85  # The estimate itself is one question short.
