"""The examples' learning curves."""


def save_curve(path, curve, title, *, goal):
    """Plot a dict from environment steps to mean returns."""
    save_curves(path, {None: curve}, title, goal=goal)


def save_curves(path, curves, title, *, goal, measure="mean return", unit="environment steps"):
    """Plot a dict from names to curves, with a legend if there are several."""
    from matplotlib.figure import Figure

    axes = Figure(figsize=(6, 3.5), layout="constrained").subplots()
    for name, curve in curves.items():
        axes.plot(list(curve), list(curve.values()), marker=".", label=name)
    axes.axhline(goal, color="grey", linestyle=":")
    axes.set(title=title, xlabel=unit, ylabel=measure)
    if len(curves) > 1:
        axes.legend()
    axes.figure.savefig(path)
    print(f"saved {path}")
