from tests.prefixes.support import fleet as fleet
