"""The bird/no-bird model, which turns a recording's weak label into a probability every five seconds."""
