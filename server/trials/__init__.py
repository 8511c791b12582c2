"""What the comparison and the planner share: many short runs of one scenario, and their summary.

Trials use the same records again and again, so they keep no release and no model, only scores.
"""
