"""The choice of backend and adapters: a pure function of the problem and the target."""
