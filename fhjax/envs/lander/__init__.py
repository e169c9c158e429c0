"""Lunar Lander and its rigid-body physics. Units are metres, kilograms and seconds."""
