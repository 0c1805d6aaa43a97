"""From measurements to a profile, and the profile's errors on runs that it never saw."""

from loratwin.measure.calibrate.calibration import calibrate
from loratwin.measure.calibrate.validation import error_table, held_out_errors, validate

__all__ = ["calibrate", "error_table", "held_out_errors", "validate"]
