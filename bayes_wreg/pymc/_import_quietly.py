"""Imports PyTensor without its log lines about a missing C++ compiler, which this package never uses."""

import importlib
import logging


def _is_not_about_the_compiler(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("g++ not ")


_logger = logging.getLogger("pytensor.configdefaults")
_logger.addFilter(_is_not_about_the_compiler)
try:
    importlib.import_module("pytensor")
finally:
    _logger.removeFilter(_is_not_about_the_compiler)
