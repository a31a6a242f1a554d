"""Turns an app's request into a follow-up.

``body`` writes the new request. ``places`` says where its challenge goes, and ``effects`` what to leave out.
"""
