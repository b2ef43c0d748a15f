"""Objectives, and the exact top K over the user x ad grid."""
