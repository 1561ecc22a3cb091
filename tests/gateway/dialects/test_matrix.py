"""The documented matrix is the one that the dialects give."""

from tests.gateway.dialects import matrix


def test_the_matrix_is_current():
    assert matrix.PAGE.read_text() == matrix.current_page(), f"run python -m {matrix.__name__}"
