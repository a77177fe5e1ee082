"""Constants and memory layouts that a kernel and its portable definition must agree on."""

# Threefry-2x32-20 (Salmon et al. 2011): the rotations of odd and even groups of four rounds, and
# the constant that extends the key.
ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
KEY_PARITY = 0x1BD11BDA

# What `threefry` makes of each pair of words.
WORDS, BITS, UNIFORM, NORMAL = range(4)
# A uniform draw is a multiple of 1 / UNIFORM_STEPS.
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

# The noise of evolution strategies makes a normal of each of Threefry's two words, which halves its
# cost. A run of this many counters gives that many entries from its first words, and then as many
# from its second words. So neither a CPU's vectors nor a GPU's warps have to interleave them.
NOISE_RUN = 16


def noise_counters(size: int) -> int:
    """Return how many counters, in whole runs, give `size` entries of noise."""
    return -(-size // (2 * NOISE_RUN)) * NOISE_RUN


# A gamma variable of shape `alpha` is one of shape a = alpha + GAMMA_BOOST, times powers of
# that many uniforms. With z a normal draw and e = z / sqrt(a), the former's quantile is given by
# log(G / a) = e + P0(e) + P1(e) / a + P2(e) / a^2 + P3(e) / a^3, in the form of Temme (1992). The
# polynomials, highest power first, are fitted so that the distribution function is right to 5e-7.
GAMMA_BOOST = 4
GAMMA_QUANTILE = (
    (
        -3.82352077e-07, 1.01475076e-06, 5.25174479e-06, -3.16732849e-05, 6.30477877e-05,
        0.000243936249, -0.0037135299, 0.0277684352, -0.166665309, 0.0, 0.0,
    ),
    (
        -3.95346707e-06, 7.69911894e-05, -0.000375709485, -3.85564932e-05, 0.00607790318,
        -0.0363836113, 0.138905286, -0.333333838,
    ),
    (0.000748261361, -0.00159828252, -0.0024665392, 0.0152482152, -0.0358555723),
    (0.00292331331, -0.00257571899, 0.0021299623),
)  # fmt: skip

# Stirling's series in 1 / z^2, highest power first, for z times the remainder of log-gamma, and for
# z^2 times (log(z) - digamma(z) - 1 / 2z). From `STIRLING_FROM` on, they are right to 1e-11.
STIRLING_FROM = 6
LOG_GAMMA_SERIES = (1 / 1188, -1 / 1680, 1 / 1260, -1 / 360, 1 / 12)
DIGAMMA_SERIES = (1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12)

# A truncated Gaussian is integrated from its mode outwards, by Gauss-Legendre quadrature on [0, 1],
# up to where its density has fallen by a factor of exp(GAUSSIAN_DEPTH). That is right to 1e-10.
GAUSSIAN_DEPTH = 26
QUADRATURE_POINTS = (
    0.005299532504175, 0.02771248846338, 0.06718439880608, 0.1222977958225, 0.1910618777987,
    0.2709916111714, 0.3591982246104, 0.4524937450812, 0.5475062549188, 0.6408017753896,
    0.7290083888286, 0.8089381222013, 0.8777022041775, 0.9328156011939, 0.9722875115366,
    0.9947004674958,
)  # fmt: skip
QUADRATURE_WEIGHTS = (
    0.01357622970588, 0.03112676196932, 0.04757925584125, 0.06231448562777, 0.07479799440829,
    0.0845782596975, 0.09130170752246, 0.09472530522753, 0.09472530522753, 0.09130170752246,
    0.0845782596975, 0.07479799440829, 0.06231448562777, 0.04757925584125, 0.03112676196932,
    0.01357622970588,
)  # fmt: skip
# The steps of Newton's method that find its quantile, to the precision of float64.
QUANTILE_STEPS = 4

# Below this log-probability, `exp` gives 0 in every dtype. Unlike -inf, it is safe to multiply.
LOG_OF_ZERO = -1e4

# A row's class in the gathering primitives: nothing to gather, or padding that is never read.
NO_CLASS, SKIP_ROW = -1, -2

# `standardize` first divides by this power of two, which is exact. Dividing by 2 keeps the
# difference of two huge values finite. A further 8 keeps the reciprocal of that difference from
# being so small that XLA flushes it to 0.
HEADROOM = 16

# Log-ratios are capped short of where exp overflows, which would make even a clipped ratio's
# gradient NaN.
MAX_LOG_RATIO = {"float32": 80, "float64": 700}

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
# The strategies of hindsight replay: which steps of a step's episode may give it a new goal.
FUTURE, FINAL, EPISODE = range(3)
# Goals are drawn with the same key as the steps, so they use counters that the steps never reach.
FIRST_GOAL_COUNTER = -(1 << 31)

# The keyed permutation behind `perturb`: a Feistel network whose round function is two odd
# multipliers with a shift between them.
FEISTEL_ROUNDS = 6
FEISTEL_MULTIPLIERS = (0x2C1B3C6D, 0x297A2D39)
# How a row of `perturb` uses its key's counters: one for each round, one for both the gate (whether
# the row is mutated at all) and the offset of its entries, and then one for each candidate entry.
GATE_COUNTER = FEISTEL_ROUNDS
FIRST_CANDIDATE_COUNTER = 16


def feistel_domain(size: int) -> tuple[int, int]:
    """Return `(high, low_bits)` such that ``high << low_bits`` barely exceeds `size`.

    Both halves have at least 16 values, because a smaller network mixes poorly.
    """
    low_bits = max(4, ((size - 1).bit_length() + 1) // 2)
    return max(16, -(-size >> low_bits)), low_bits


#: Added to a variance, so that a feature that never changes is not divided by 0.
VARIANCE_EPSILON = 1e-8


#: The most frames that an arc of a transducer may move on by. A GPU keeps that many steps at hand.
MAX_DURATION = 64


def arc_spans(options: dict[str, int]) -> tuple[int, tuple[int, ...], tuple[int, ...]]:
    """Return the skew of a transducer's lattice, and the spans of its blank and its label arcs.

    The durations of the arcs are the `options` ``blank_0, blank_1, ...`` and ``label_0, ...``.
    """
    blanks = [options[f"blank_{i}"] for i in range(len(options)) if f"blank_{i}" in options]
    labels = [options[f"label_{i}"] for i in range(len(options)) if f"label_{i}" in options]
    skew = 1 if min(labels) == 0 else 0
    return skew, tuple(blanks), tuple([duration + skew for duration in labels])
