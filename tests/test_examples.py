"""The examples and the manual's code, run as a reader would."""

import re
import wave
from pathlib import Path

import numpy as np
import pytest
import torch

import rlcore
from support import run_python

ROOT = Path(__file__).parents[1]
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PAGES.remove(ROOT / "docs" / "distributed.md")  # which tests/distributed runs
PAGES.remove(ROOT / "docs" / "gpus.md")  # which tests/hardware runs


def run_example(name, *arguments, plot, **environment):
    """Return the output, and the figure in its line of results."""
    command = [str(ROOT / "examples" / f"{name}.py"), *arguments, "--plot", str(plot)]
    output = run_python(command, **ONE_THREAD, **environment).stdout
    assert plot.read_bytes().startswith(b"\x89PNG")
    return output, float(
        re.search(r"(?:mean return|error rate|success rate).*: (-?[\d.]+)", output)[1]
    )


@pytest.mark.only("numpy", "torch", "jax", kernels=True)
@pytest.mark.on_host
@pytest.mark.every_case
def test_dqn_learns(lib, tmp_path):
    steps = "6200" if lib.name == "numpy" else "2100"
    output, score = run_example(
        "dqn_cartpole", "--steps", steps, plot=tmp_path / "curve.png", RLCORE_BACKEND=lib.name
    )
    assert re.search(f"runs on {lib.name}.*cpu kernels", output)
    assert score > (100 if lib.name == "numpy" else 30)  # a random policy gets 22


@pytest.mark.parametrize(
    ("name", "options", "least"),
    [
        ("dqn_jax", "--rounds=2", 50),  # an untrained agent gets 13
        ("erl", "--seed=2 --generations=12", -150),  # this seed's first champion gets -500
        ("ppo_pendulum", "--rollouts=16", -600),  # untrained: -1192
        ("ppo_taxi", "--rollouts=11", -100),  # untrained: -200
        ("sac_pendulum", "--steps=2000", -600),  # untrained: -1199
    ],
)
def test_agents_learn(tmp_path, name, options, least):
    assert run_example(name, *options.split(), plot=tmp_path / "curve.png")[1] >= least


def test_open_es_learns_the_same_with_any_number_of_workers(tmp_path):
    options = "--seed=1", "--generations=6"
    (first, score), (second, _) = [
        run_example("open_es", *options, f"--workers={n}", plot=tmp_path / "curve.png")
        for n in (1, 3)
    ]
    assert first == second  # which includes a checksum of the weights
    assert score >= 200  # untrained: 9


def scores_with_and_without_its_method(name, options, folder):
    output, score = run_example(name, *options.split(), plot=folder / "curves.png")
    return score, float(re.search(r" without .*: ([\d.]+)", output)[1])


def test_bits_are_flipped_only_with_hindsight(tmp_path):
    options = "--bits=15 --steps=19200"
    score, without = scores_with_and_without_its_method("her_bit_flipping", options, tmp_path)
    assert score >= 0.5
    assert without <= 0.05


def test_r2d2_balances_only_with_memory(tmp_path):
    """It stops once solved, which with this seed takes about 4,000 steps."""
    score, without = scores_with_and_without_its_method("r2d2_cartpole", "--seed=2", tmp_path)
    assert score >= 200
    assert without <= 130


def test_r2d2_recovers_the_actors_states_despite_padding(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    import r2d2_cartpole as r2d2

    # The ring overwrites the first episode's start, so padding also precedes a state that is not 0.
    buffer = rlcore.replay.ReplayBuffer(30, backend="torch", rng=0)
    network = r2d2.QNetwork(memory=True)
    for episode in torch.linspace(-1, 1, 126).reshape(2, 21, 3):
        _, states = network(episode[:-1, None], torch.zeros(1, r2d2.STATE_SIZE))
        before = torch.cat([torch.zeros(1, r2d2.STATE_SIZE), states[:-1, 0]])
        buffer.add_episode(episode, [0] * 20, 0.0, terminated=True, state=before)

    windows = buffer.sample_sequences(256, r2d2.LENGTH, burn_in=r2d2.BURN_IN)
    assert not windows.valid[0].all()
    valid, stored = windows.valid[r2d2.BURN_IN :], windows.extras["state"][r2d2.BURN_IN :]
    torch.testing.assert_close(r2d2.unroll(network, windows)[1][:-1][valid], stored[valid])


@pytest.mark.parametrize("name", ["dqn_cartpole", "erl", "open_es"])
def test_small_networks_run_on_one_blas_thread(name, monkeypatch):
    for variable in ONE_THREAD:
        monkeypatch.delenv(variable, raising=False)
    code = f"""
        import sys
        sys.path.append({str(ROOT / "examples")!r})
        import {name}, threadpoolctl
        print({{pool["num_threads"] for pool in threadpoolctl.threadpool_info()}})
    """
    assert run_python(code).stdout == "{1}\n"


def save_tiny_chat_model(folder):
    import tokenizers
    import transformers

    words = ["<end>", "<other>", "+", "?", *"012"]
    vocabulary = tokenizers.models.WordLevel({x: i for i, x in enumerate(words)}, "<other>")
    core = tokenizers.Tokenizer(vocabulary)
    core.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>")
    tokenizer.chat_template = "{{ messages[-1].content }}"
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(
        vocab_size=len(words), num_attention_heads=2, eos_token_id=0, **sizes
    )
    torch.manual_seed(0)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)


def test_grpo_raises_the_reward_of_a_tiny_random_model(tmp_path):
    save_tiny_chat_model(tmp_path)
    options = f"--model={tmp_path}", "--largest=1", "--learning-rate=3e-3", "--steps=80"
    output, _ = run_example("grpo_addition", *options, plot=tmp_path / "a.png", HF_HUB_OFFLINE="1")
    first, last = map(float, re.findall(r"fifth of the steps: ([\d.]+)", output))
    assert last > max(first + 0.2, 0.6)  # one fixed answer would earn 0.5


@pytest.mark.parametrize(
    ("loss", "topology"), [("plain", "rna"), ("tiled", "rna"), ("pruned", "rna"), ("plain", "tdt")]
)
@pytest.mark.costly
def test_spoken_digits_learns_to_tell_tones_apart(tmp_path, loss, topology):
    for digit in range(10):
        for index in (0, 5):
            with wave.open(str(tmp_path / f"{digit}_tone_{index}.wav"), "wb") as file:
                file.setparams((1, 2, 8000, 0, "NONE", ""))
                tone = np.sin(np.arange(1600) * (digit + 1) * 0.27) * np.hanning(1600)
                file.writeframes((9000 * tone).astype("<i2").tobytes())
    options = str(tmp_path), "--steps=120", f"--topology={topology}", f"--loss={loss}"
    _, error_rate = run_example("spoken_digits", *options, plot=tmp_path / "alignment.png")
    assert error_rate <= 30


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```python" in page.read_text("utf-8")],
    ids=lambda page: page.name,
)
def test_code_in_the_manual_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL):
        exec(compile(block, page.name, "exec"), names)
