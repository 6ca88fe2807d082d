"""Row labels common to all tables."""

ALL = "all"
OUTSIDE = "outside zones"
NOT_COVERED = "not covered"
