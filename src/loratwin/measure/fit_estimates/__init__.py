"""Fitting the constants of `loratwin.core.estimate` to public measurements, and scoring them."""
