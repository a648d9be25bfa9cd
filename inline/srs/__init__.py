"""Sounding reference signals: their pilots and the channel estimate."""
