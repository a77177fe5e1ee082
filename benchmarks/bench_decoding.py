"""Greedy decoding and beam search of 32 utterances, with an LSTM predictor.

Random weights would emit labels at no sensible rate. So the frames and the predictor are set up to
act as trained ones do: about one frame in four points to a label and more weakly to its rival, and
the predictor cancels both once either is emitted. Every decoder runs the same two networks.
"""

from functools import partial

import jax
import numpy as np
import torch
from torch import nn
from torchaudio.models import RNNTBeamSearch

from harness import faster, note, race, within
from rlcore import decoding

BATCH, MAX_FRAMES, LABEL_SHARE = 32, 100, 0.25  # 4 to 8 seconds, in frames of 80 ms
MAX_SYMBOLS, BEAM = 10, 4
#: The networks' width, the number of classes, and the target.
MODELS = (640, 1025, 5), (320, 501, None)
#: Logits, against about 0 for a class that nothing points to.
BLANK_LOGIT, LABEL_LOGIT = 10.0, 14.0


class Transducer(nn.Module):
    """The blank is the last class, as torchaudio needs."""

    def __init__(self, width, classes):
        super().__init__()
        self.blank = classes - 1
        self.embedding, self.cell = nn.Embedding(classes, width), nn.LSTMCell(width, width)
        self.projection, self.output = nn.Linear(width, width), nn.Linear(width, classes)
        # Adding a class's direction to the joiner's input raises its logit by about 1.
        self.directions = torch.randn(classes, width).sign() / 64
        self.directions[self.blank] = 0
        self.rivals = torch.cat(
            [self.directions[torch.arange(self.blank) ^ 1], self.directions[-1:]]
        )
        self.cancelled = LABEL_LOGIT * (self.directions + self.rivals)
        self.output.weight.copy_(self.directions * 64**2 / width)
        self.output.bias[self.blank] = BLANK_LOGIT
        self.projection.weight /= 4

    def predictor(self, labels, state):
        state = self.cell(self.embedding(labels), state)
        return self.projection(state[0]) - self.cancelled[labels], state

    def joiner(self, encoded, predicted):
        return self.output(torch.tanh(encoded + predicted))

    def utterances(self):
        shape = BATCH, MAX_FRAMES
        has_label = torch.rand(*shape, 1) < LABEL_SHARE
        labels = torch.randint(self.blank, shape)
        label, rival = self.directions[labels], self.rivals[labels]
        pointing = LABEL_LOGIT * (label + torch.rand(*shape, 1) * rival)
        lengths = torch.linspace(MAX_FRAMES / 2, MAX_FRAMES, BATCH).long()
        return has_label * pointing + torch.randn_like(label) / 64, lengths

    # What torchaudio's search calls.

    def transcribe(self, encoded, lengths):
        return encoded, lengths

    def predict(self, labels, lengths, state):
        predicted, state = self.predictor(labels[:, 0], state and tuple(state[0]))
        return predicted[:, None], lengths, [list(state)]

    def join(self, encoded, frames_lengths, predicted, labels_lengths):
        return self.joiner(encoded, predicted)[:, None], frames_lengths, labels_lengths


def in_jax(model):
    """Return the model's predictor and joiner, as functions of `weights` and their own inputs."""

    def linear(weights, name, x, suffix=""):
        return x @ weights[f"{name}.weight{suffix}"] + weights[f"{name}.bias{suffix}"]

    def predictor(weights, labels, state):
        hidden, cell = state or (jax.numpy.zeros((len(labels), model.cell.hidden_size)),) * 2
        gates = linear(weights, "cell", weights["embedding.weight"][labels], "_ih")
        enter, keep, new, leave = jax.numpy.split(
            gates + linear(weights, "cell", hidden, "_hh"), 4, 1
        )
        cell = jax.nn.sigmoid(keep) * cell + jax.nn.sigmoid(enter) * jax.numpy.tanh(new)
        hidden = jax.nn.sigmoid(leave) * jax.numpy.tanh(cell)
        return linear(weights, "projection", hidden) - weights["cancelled"][labels], (hidden, cell)

    def joiner(weights, encoded, predicted):
        return linear(weights, "output", jax.numpy.tanh(encoded + predicted))

    matrices = {name: x if "embedding" in name else x.t() for name, x in model.state_dict().items()}
    weights = {name: x.numpy() for name, x in (matrices | {"cancelled": model.cancelled}).items()}
    return predictor, joiner, jax.device_put(weights)


def ours(decode, model, encoded, lengths, **options):
    """Return the decoder on eager Torch and on jitted JAX."""
    options |= {"blank": model.blank, "max_symbols": MAX_SYMBOLS}
    *functions, weights = in_jax(model)
    arrays = jax.device_put((encoded.numpy(), lengths.numpy()))

    @jax.jit
    def compiled(weights, *arrays):
        return decode(*[partial(f, weights) for f in functions], *arrays, None, **options)

    return {
        "Torch": lambda: decode(model.predictor, model.joiner, encoded, lengths, None, **options),
        "jitted JAX": lambda: jax.block_until_ready(compiled(weights, *arrays)),
    }


def greedy_by_hand(predictor, best_class, frames, blank):
    """The usual loop, which runs the predictor only after a label and computes no scores.

    `blank` is an array of one entry, and so is the result of ``best_class(frame, predicted)``.
    """
    labels, (predicted, state), blank = [], predictor(blank, None), blank.item()
    for frame in frames[:, None]:
        for _ in range(MAX_SYMBOLS):
            best = best_class(frame, predicted)
            if (label := best.item()) == blank:
                break
            labels.append(label)
            predicted, state = predictor(best, state)
    return labels


def best_transcripts(result):
    best = result.labels.reshape(BATCH, -1, result.labels.shape[-1])[:, 0].tolist()
    return [[x for x in labels if x >= 0] for labels in best]


def compare(work, decoders, peer_name, peer, target):
    """Race decoders against a peer, check that they agree with it, and return its transcripts."""
    found = []
    *times, peer_time = race(*decoders.values(), lambda: found.append(peer()), rounds=5)
    for (name, decode), seconds in zip(decoders.items(), times, strict=True):
        if best_transcripts(decode()) != found[0]:
            raise AssertionError(f"{work}, {name}: the transcripts are not those of {peer_name}")
        faster(f"{work}, {name}", seconds, peer_name, peer_time, target)
    return found[0]


def against_a_loop(work, model, encoded, lengths, target):
    """Each framework races a loop of its own, so that both sides multiply matrices alike."""
    predictor, joiner, weights = in_jax(model)
    best_in_jax = jax.jit(lambda *arrays: joiner(*arrays).argmax(-1))
    loops = {
        "Torch": (model.predictor, lambda a, b: model.joiner(a, b).argmax(-1), torch.asarray),
        "jitted JAX": (
            partial(jax.jit(predictor), weights),
            partial(best_in_jax, weights),
            np.asarray,
        ),
    }

    def loop(predictor, best_class, convert):
        frames, blank = convert(encoded), convert([model.blank])
        pairs = zip(frames, lengths.tolist(), strict=True)
        return [greedy_by_hand(predictor, best_class, x[:n], blank) for x, n in pairs]

    for name, decode in ours(decoding.greedy, model, encoded, lengths).items():
        found = compare(
            f"greedy, {work}", {name: decode}, "by hand", partial(loop, *loops[name]), target
        )
    note(f"greedy, {work}", f"{sum(map(len, found))} labels on {lengths.sum()} frames")


def against_torchaudio(work, model, encoded, lengths, target):
    # Ranked by score alone, as ours are. Its default divides by the length.
    search = RNNTBeamSearch(
        model, model.blank, hypo_sort_key=lambda x: x[3], step_max_tokens=MAX_SYMBOLS
    )

    def peer():
        return [search(x[:n], n, BEAM)[0][0][1:] for x, n in zip(encoded, lengths, strict=True)]

    decoders = ours(decoding.beam_search, model, encoded, lengths, beam=BEAM)
    compare(f"beam of {BEAM}, {work}", decoders, "torchaudio", peer, target)


def against_the_networks(work, model, encoded, lengths, _):
    """Time the Torch decoders beside a replay of their calls to the networks, which is a floor."""

    def recorded(function, calls):
        def call(*inputs):
            calls.append(partial(function, *inputs))
            return function(*inputs)

        return call

    def replay(calls):
        for call in calls:
            call()

    options = {"blank": model.blank, "max_symbols": MAX_SYMBOLS}
    for name, decoder in {
        "greedy": partial(decoding.greedy, **options),
        f"beam of {BEAM}": partial(decoding.beam_search, beam=BEAM, **options),
    }.items():
        calls, networks = [], (model.predictor, model.joiner)
        decoder(*[recorded(f, calls) for f in networks], encoded, lengths, None)
        decode = partial(decoder, *networks, encoded, lengths, None)
        whole, floor = race(decode, partial(replay, calls), rounds=5)
        within(f"{name}, {work}, Torch", whole, "its networks", floor)


def case(width, classes, target):
    torch.manual_seed(0)
    model = Transducer(width, classes)
    return f"width {width}, {classes} classes", model, *model.utterances(), target


@torch.inference_mode()
def main():
    for sizes in MODELS:
        against_a_loop(*case(*sizes))
        against_torchaudio(*case(*sizes))
        against_the_networks(*case(*sizes))
