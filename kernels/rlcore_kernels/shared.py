"""Constants and memory layouts that a kernel and its portable definition must agree on."""

# Threefry-2x32-20 (Salmon et al. 2011): the rotations of odd and even groups of four rounds, and
# the constant that extends the key.
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA

# What `threefry` makes of each pair of words.
WORDS, BITS, UNIFORM, NORMAL = range(4)
# A uniform is a whole number of these parts of 1.
UNIFORM_STEPS = 1 << 23

# sqrt(2) * erfinv(x) / x as polynomials, highest power first, fitted to 2e-7. With
# w = -log(1 - x^2), the first is in w - 2.5 and serves w < 5; the second is in sqrt(w) - 3.
QUANTILE_CENTRE = (
    3.19696802e-08, 4.83978825e-07, -4.88579604e-06, -6.19474573e-06, 0.000308741177,
    -0.00177308282, -0.0059076601, 0.348802717, 2.12331347,
)  # fmt: skip
QUANTILE_TAIL = (
    -0.000249303927, 0.000112760731, 0.00186727693, -0.0051628834, 0.00813330677,
    -0.0107895522, 0.0133462867, 1.41658182, 4.00643444,
)  # fmt: skip

# A row's class in the gathering primitives: nothing to gather, or padding that is never read.
NO_CLASS, SKIP_ROW = -1, -2

# `standardize` first divides by this power of two, which is exact. Dividing by 2 keeps the
# difference of two huge values finite. A further 8 keeps the reciprocal of that difference from
# being so small that XLA flushes it to 0.
HEADROOM = 16

# The sums of TD errors that `recurrence` can form.
ADVANTAGE, OFF_POLICY, LAMBDA_RETURN = range(3)

# The most that a GPU's thread loads or stores in one instruction.
PACK_BYTES = 16

# Sixteen float32 children fill one cache line.
FANOUT = 16
# The root's node also has room for dropped writes, and for the largest value ever written.
ROOT, SPARE, HIGHEST = range(3)


def tree_levels(capacity: int) -> tuple[int, ...]:
    """Return where each level of a tree starts in its flat array, root first, then the length.

    Every level is padded with zeros to whole nodes. The first node is the root's.
    """
    sizes = [-(-capacity // FANOUT) * FANOUT]
    while sizes[-1] > FANOUT:
        sizes.append(-(-sizes[-1] // FANOUT**2) * FANOUT)
    starts = [0, FANOUT]
    for size in reversed(sizes):
        starts.append(starts[-1] + size)
    return tuple(starts)


# A bit that no replay step's id has. It marks the id of a window that runs across episodes.
CROSSING = 1 << 30
# Which step of its episode gives a step its goal, in hindsight.
FUTURE, FINAL, EPISODE = range(3)
# Goals are drawn with the key that has drawn the steps, from counters that are far from theirs.
FIRST_GOAL_COUNTER = -(1 << 31)

# The keyed permutation behind `perturb`: a Feistel network whose round function is two odd
# multipliers with a shift between them.
FEISTEL_ROUNDS = 6
FEISTEL_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)
# Counters of a row's key: one per round, one for the gate and rotation, then one per candidate.
GATE_COUNTER = FEISTEL_ROUNDS
FIRST_CANDIDATE_COUNTER = 16


def feistel_domain(size: int) -> tuple[int, int]:
    """Return `(high, low_bits)` such that ``high << low_bits`` barely exceeds `size`.

    Both halves have at least 16 values, because a smaller network mixes poorly.
    """
    low_bits = max(4, ((size - 1).bit_length() + 1) // 2)
    return max(16, -(-size >> low_bits)), low_bits
