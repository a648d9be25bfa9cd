"""The supervisor, the radio process, and the timetable between them and the co-tenant."""
