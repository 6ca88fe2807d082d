"""Step definitions, planning and execution, shared by all runners."""
