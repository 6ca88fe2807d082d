"""Store maintenance: verification, repair, pruning and plan history."""
