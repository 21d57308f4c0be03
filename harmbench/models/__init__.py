"""The one model interface, its configuration, and the backends that run in this process."""
