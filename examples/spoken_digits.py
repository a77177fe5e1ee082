"""Train a small Torch transducer to transcribe strings of spoken digits.

It needs the `recordings` folder of the Free Spoken Digit Dataset, by Zohar Jackson and
contributors (CC BY-SA 4.0): github.com/Jakobovski/free-spoken-digit-dataset
"""

import argparse
import random
import wave
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from rlcore import decoding, losses

RATE, WINDOW, HOP = 8000, 200, 80  # samples per second, per spectrum, and between spectra
MEL_BINS, STRIDE = 32, 4  # the encoder gives one frame for every STRIDE spectra
BLANK, HIDDEN, BATCH_SIZE = 10, 128, 16
BAND_WIDTH = 3  # label positions that the pruned loss keeps on each frame, of up to seven
# TDT's durations are in frames of 40 ms, and a digit lasts about ten of them.
TOPOLOGIES = {"rnnt": "rnnt", "rna": "rna", "tdt": losses.TDT([0, 1, 2, 3, 4], sigma=0.05)}


def mel_filters():
    edges = 700 * np.expm1(np.linspace(0, np.log1p(RATE / 2 / 700), MEL_BINS + 2))
    frequencies = np.fft.rfftfreq(256, 1 / RATE)
    return torch.tensor(
        np.array([np.interp(frequencies, edges[i : i + 3], [0, 1, 0]) for i in range(MEL_BINS)])
    ).float()


def read_clips(folder):
    """Return the training and test clips, as pairs of a digit and its log-mel frames."""
    train, test, filters = [], [], mel_filters()
    for path in sorted(folder.rglob("[0-9]_*_*.wav")):
        with wave.open(str(path)) as file:
            if (file.getframerate(), file.getsampwidth(), file.getnchannels()) != (RATE, 2, 1):
                raise SystemExit(f"{path} must be 16-bit mono at {RATE} Hz")
            samples = torch.tensor(np.frombuffer(file.readframes(-1), "<i2")).float()
        samples /= samples.abs().max().clamp(min=1)
        power = (
            torch.stft(
                samples, 256, HOP, WINDOW, torch.hann_window(WINDOW), return_complex=True
            ).abs()
            ** 2
        )
        clip = int(path.name[0]), (torch.log(filters @ power + 1e-4).T + 3) / 3
        # The dataset's official test set is recordings 0 to 4 of each speaker and digit.
        (test if int(path.stem.rpartition("_")[2]) < 5 else train).append(clip)
    if not train or not test:
        raise SystemExit(
            f"found no training or no test clips like 7_jackson_32.wav in {folder}\n\n{__doc__}"
        )
    return train, test


def collate(strings):
    """Join each string of clips, and return padded frames and digits, and their lengths.

    The frames' lengths are those after the encoder's subsampling.
    """
    frames = [torch.cat([clip for _, clip in string]) for string in strings]
    digits = [torch.tensor([digit for digit, _ in string]) for string in strings]
    lengths = [-(-len(x) // STRIDE) for x in frames], [len(x) for x in digits]
    return pad_sequence(frames, True), pad_sequence(digits, True), *map(torch.tensor, lengths)


class Transducer(nn.Module):
    def __init__(self, topology):
        super().__init__()
        durations = topology.durations if isinstance(topology, losses.TDT) else ()
        outputs = BLANK + 1 + len(durations)

        def block(inputs, **options):
            return nn.Sequential(
                nn.Conv1d(inputs, HIDDEN, 5, **options),
                nn.BatchNorm1d(HIDDEN),
                nn.ReLU(),
                nn.Dropout(0.1),
            )

        self.subsample = nn.Sequential(
            *(block(inputs, stride=2, padding=2) for inputs in (MEL_BINS, HIDDEN))
        )
        self.context = nn.ModuleList(block(HIDDEN, padding="same") for _ in range(4))
        self.embedding, self.predictor = (
            nn.Embedding(BLANK + 1, 32),
            nn.GRU(32, HIDDEN, batch_first=True),
        )
        self.memory = nn.GRU(HIDDEN, HIDDEN, batch_first=True)  # lets RNN-T tell "6 6" from "6"
        self.projection = nn.Linear(HIDDEN, HIDDEN)
        self.joiner = nn.Sequential(nn.Tanh(), nn.Linear(HIDDEN, outputs))
        # Only the pruned loss uses these, to find its band.
        self.simple_encoder, self.simple_predictor = (nn.Linear(HIDDEN, outputs) for _ in range(2))

    def encode(self, frames):
        x = self.subsample(frames.mT)
        for block in self.context:
            x = x + block(x)
        return self.projection(x.mT) + self.memory(x.mT)[0]

    def predict(self, digits, state=None):
        return self.predictor(self.embedding(digits), state)

    def forward(self, frames, digits):
        predicted, _ = self.predict(nn.functional.pad(digits, (1, 0), value=BLANK))
        return self.encode(frames), predicted

    def join(self, encoded, predicted):
        return self.joiner(encoded + predicted)


def plain_loss(model, encoded, predicted, *targets, **options):
    logits = model.join(encoded[:, :, None], predicted[:, None])
    return losses.rnnt_loss(logits, *targets, from_logits=True, **options)


def tiled_loss(model, *batch, **options):
    return losses.tiled_transducer_loss(model.join, *batch, **options)


def pruned_loss(model, encoded, predicted, digits, *lengths, topology, **options):
    simple_logits = model.simple_encoder(encoded), model.simple_predictor(predicted)
    options["topology"] = topology
    simple, occupancy = losses.simple_transducer_loss(
        *simple_logits, digits, *lengths, lm_only_scale=0.25, **options
    )
    band = losses.transducer_band(occupancy, *lengths, BAND_WIDTH, topology=topology)
    logits = model.join(*losses.gather_band(encoded, predicted, band))
    return 0.5 * simple + losses.pruned_transducer_loss(logits, band, digits, *lengths, **options)


LOSSES = {"plain": plain_loss, "tiled": tiled_loss, "pruned": pruned_loss}


@torch.no_grad()
def decode(model, strings, topology):
    """Return each string's digits by greedy decoding, and the number of calls of the joiner."""
    frames, _, lengths, _ = collate(strings)

    def predictor(digits, state):  # a GRU's state has the batch on its second axis
        predicted, state = model.predict(digits[:, None], state[None])
        return predicted[:, 0], state[0]

    def joiner(encoded, predicted):
        nonlocal steps
        steps += 1
        return model.join(encoded, predicted)

    steps, state = 0, torch.zeros(len(strings), HIDDEN)
    result = decoding.greedy(
        predictor, joiner, model.encode(frames), lengths, state, topology=topology, blank=BLANK
    )
    return [digits[digits >= 0].tolist() for digits in result.labels], steps


def edit_distance(a, b):
    row = list(range(len(b) + 1))
    for i, x in enumerate(a, 1):
        above, row = row, [i]
        for j, y in enumerate(b):
            row.append(min(above[j] + (x != y), above[j + 1] + 1, row[j] + 1))
    return row[-1]


@torch.no_grad()
def draw_alignment(model, string, topology, path):
    from matplotlib.figure import Figure

    frames, digits, *lengths = collate([string])
    encoded, predicted = model(frames, digits)
    logits = model.join(encoded[:, :, None], predicted[:, None])
    emitted = losses.transducer_align(
        logits, digits, *lengths, topology=topology, blank=BLANK, from_logits=True
    )
    axes = Figure(figsize=(8, 3), layout="constrained").subplots()
    axes.imshow(
        frames[0].T,
        origin="lower",
        aspect="auto",
        extent=(0, frames.shape[1] * HOP / RATE, 0, MEL_BINS),
    )
    for digit, time in zip(
        digits[0].tolist(), (emitted[0] * STRIDE * HOP / RATE).tolist(), strict=True
    ):
        axes.axvline(time, color="white")
        axes.text(time, MEL_BINS + 0.5, digit, ha="center", size="large")
    axes.set(xlabel="seconds", ylabel="mel band")
    axes.figure.savefig(path)
    print(f"saved {path}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recordings", type=Path, help="the folder of WAV files")
    parser.add_argument("--loss", choices=LOSSES, default="plain")
    parser.add_argument("--topology", choices=TOPOLOGIES, default="rnnt")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", metavar="FILE", help="save the alignment of one test string")
    args = parser.parse_args()

    random.seed(args.seed)
    torch.manual_seed(args.seed)
    topology = TOPOLOGIES[args.topology]
    (train, test), model = read_clips(args.recordings), Transducer(topology)
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=args.steps)
    options = {"topology": topology, "blank": BLANK, "reduction": "mean"}
    for _ in (progress := tqdm(range(args.steps), unit="step")):
        count = random.randint(1, 6)
        frames, digits, *lengths = collate(
            [random.choices(train, k=count) for _ in range(BATCH_SIZE)]
        )
        loss = LOSSES[args.loss](model, *model(frames, digits), digits, *lengths, **options)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5)
        optimizer.step()
        schedule.step()
        progress.set_postfix(loss_per_digit=loss.item() / count, refresh=False)

    model.eval()
    random.shuffle(test)
    strings = [test[i : i + 5] for i in range(0, len(test), 5)]
    transcripts, steps_together = decode(model, strings, topology)
    errors = sum(
        edit_distance(transcript, [digit for digit, _ in string])
        for transcript, string in zip(transcripts, strings, strict=True)
    )
    print(
        f"digit error rate on {len(test)} test clips, in strings of five: {errors / len(test):.1%}"
    )
    steps_alone = np.mean([decode(model, [string], topology)[1] for string in strings])
    print(f"decoding steps: {steps_alone:.1f} for a string alone, {steps_together} for the batch")
    if args.plot:
        draw_alignment(model, strings[0], topology, args.plot)


if __name__ == "__main__":
    main()
