"""The detector that judges follow-ups, and says how much of the traffic they speak for."""
