"""Checks of one reply: are its tool calls valid, is its text usable, and who signed its reasoning?

``check.check_reply`` runs them all, on forwarded traffic, probes and follow-ups alike. Its ``result`` holds
no text, so it can be journaled. Whether a fault is frequent enough for an alarm is the detectors' question.

It may import the dialects alone.
"""
