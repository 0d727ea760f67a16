from .meter import Meter as Meter
