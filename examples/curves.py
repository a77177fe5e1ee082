"""The examples' learning curves."""


def save_curve(path, curve, title, *, goal):
    """Plot a dict from environment steps to mean returns."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 3.5), layout="constrained").subplots()
    axes.plot(list(curve), list(curve.values()), marker=".")
    axes.axhline(goal, color="grey", linestyle=":")
    axes.set(title=title, xlabel="environment steps", ylabel="mean return")
    axes.figure.savefig(path)
    print(f"saved {path}")
