"""The supplement's figures on NYU Hand Pose, at the best C, which is 10⁻³: its tables 3, 6, 9 and
11.
"""

_COLUMNS = ("ProbLoss", "MeJEE", "MaJEE", "FF")
_ROWS = ("BASE σ=1", "BASE σ=5", "BASE σ=10", "DISCO γ=0.5", "cGAN init, fixed")
_FIGURES = {
    "MEU": [
        (100.8, 24.5, 51.0, 88.7),
        (96.3, 24.8, 51.2, 88.5),
        (93.3, 25.1, 51.5, 88.5),
        (80.4, 20.6, 44.5, 94.3),
        (128.9, 31.8, 64.3, 78.5),  # at C = 10⁻⁴
    ],
    "MEAN": [
        (100.8, 24.4, 50.9, 88.7),
        (96.3, 24.4, 50.9, 88.7),
        (93.3, 24.4, 50.9, 88.7),
        (80.4, 20.6, 44.3, 94.5),
    ],
    "RANDOM": [
        (100.8, 24.6, 51.0, 88.7),
        (96.3, 25.0, 51.4, 88.5),
        (93.3, 25.5, 51.8, 88.6),
        (80.4, 20.9, 45.0, 94.1),
    ],
}

METRICS = {
    method: {
        name: dict(zip(_COLUMNS, row, strict=True)) for name, row in zip(_ROWS, rows, strict=False)
    }
    for method, rows in _FIGURES.items()
}
BIMODAL = {"DISCO γ=0": {"BIC": 0}, "DISCO γ=0.5": {"BIC": 3}}
