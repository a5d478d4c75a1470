"""The finder's constants. Lengths are in strides: how far the effector moves in one decision."""

# Budgets
MAX_STEPS = 1500  # of all trials together
ENOUGH_STEPS = 900  # After these, a candidate in known units is taken as soon as it convinces.
MAX_COLUMNS = 256  # A longer vector is a picture or a scan, and is left as it is.
MAX_OBJECTS = MOST = 16  # The second limits the columns that an effector is chosen from, and the candidates.
STARTS = 8  # episodes that are only begun, since a few starts would show relations by chance
DEMONSTRATIONS = 40  # The first ones are studied.

# Probes
PULSE = 4  # env steps for which an action is held
GENTLE = 1 / 64  # of a full action. The first probes use it, in case actions are in metres.
LAGS = (0, 0.25, 0.5, 0.75, 1, 1.5, 1.75, 2, 2.5, 3, 4, 6, 8)  # env steps, for each stage of smoothing

# Lengths
NEAR = 5.0  # A large hand can touch the object from this far away, and a blind sweep goes this far.
SHIFT = 2.0  # A trial ends once it has moved the object this far.
SLIGHT = 0.3  # a distance, or a share, that hardly matters

# Counts of trials that moved the object, and of tries that may show nothing
FEWEST_TOUCHES, ENOUGH_TOUCHES, TOUCHES_TO_CALIBRATE = 3, 10, 40
TRIES = 3
HOPELESS = 4.0  # A candidate is given up once its doubt and its misses outweigh this many clean touches.

# Statistics
EXACT = 0.01  # An identity leaves less than this share of a column's spread.
CLEAR = 0.5  # a correlation, or an explained share, that is no accident
FACTOR = 2.0  # Sizes within this factor are alike.
FAR = 20.0  # Sizes beyond this factor have nothing to do with each other.
SIGMAS = 4.0
TINY = 1e-12
