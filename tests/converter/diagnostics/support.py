from converter import FastIsomap
from converter.diagnostics import diagnose


def diagnose_points(points, k=10, **params):
    """Fit with landmarks, which is fast, and return the diagnostics."""
    return diagnose(FastIsomap(n_neighbors=k, n_landmarks=200, **params).fit(points))


def get_warning_codes(report):
    return {warning.code for warning in report.warnings}


def get_warning(report, code):
    [warning] = [warning for warning in report.warnings if warning.code == code]
    return warning
