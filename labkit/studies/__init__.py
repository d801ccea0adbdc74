"""Params -> plan -> schedule -> execute."""
