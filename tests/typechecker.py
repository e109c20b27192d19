"""The checker that conftest.py applies to the whole package: an int passes for a float, as in mypy."""

from beartype import BeartypeConf, beartype

check = beartype(conf=BeartypeConf(is_pep484_tower=True))
