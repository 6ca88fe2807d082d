"""PlanetScope imagery through Planet's API, which charges for every order."""
