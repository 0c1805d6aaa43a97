"""Fitting the constants of `loratwin.estimate` to public measurements, and scoring them."""
