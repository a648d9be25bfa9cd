"""O-RAN 7.2 user-plane packets and their IQ compression."""
