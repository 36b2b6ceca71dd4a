"""Open-ended writing: each prompt gives a form, a character and a situation, and leaves the rest to the model."""

import random

from learning_bench.tasks.words import fake, options, with_article

FORMS = options("""Write a short story about; Write the opening of a novel about; Write a poem about;
    Write a diary entry by; Write a letter home from; Write a monologue for; Write a newspaper feature on;
    Tell a bedtime story about; Write a film scene with; Write a song about; Write a blog post by; Tell a legend of""")
TRAITS = options("""retired; nervous; ambitious; forgetful; homesick; stubborn; young; disgraced; cheerful; lonely;
    famous; penniless; sleepless; honest; reckless; shy; elderly; superstitious; jealous; curious""")
PLACES = options("""on a night train; in a flooded town; on Mars; in a lighthouse; at a wedding; in 1920s Cairo;
    in a hospital lift; on a fishing boat; in a desert motel; at the South Pole; in a failing circus; in a monastery;
    during a power cut; in an orchard; at a border post; in a museum after dark; under the sea; in a mountain village;
    at an airport; in a city of robots; in medieval Japan; at a school reunion; in a rainforest; in a prison kitchen""")
EVENTS = options("""finds {thing}; loses {thing}; inherits {thing}; steals {thing}; is blamed for breaking {thing};
    must sell {thing}; meets an old rival; can no longer lie; hears a voice from the past; adopts a wild animal;
    wakes up forty years later; gets one wish; is mistaken for a spy; has to make a speech; falls in love;
    keeps a promise too long; learns a family secret; wins a bet; buries {thing}; teaches a child to swim""")
THINGS = options("""a brass key; a violin; an unsent letter; a map; a stopped clock; a jar of seeds; a red coat;
    a photograph; a meteorite; a recipe book; a glass eye; a radio; a wooden horse; a ring; a suitcase of money""")
WISHES = options("""Make it funny.; Make it sad.; Make it eerie.; Use the first person.; Begin with dialogue.;
    End with a twist.; Use the present tense.; Describe the smells and sounds.; Keep the sentences short.;
    Write it for children.; Make it hopeful.; Write it like a detective novel.""")


def prompt(rng: random.Random) -> str:
    faker = fake(rng)
    job = faker.job().split(",")[0].lower()
    character = with_article(f"{rng.choice(TRAITS)} {job}")
    if rng.random() < 0.5:
        character += f" named {faker.first_name()}"
    event = rng.choice(EVENTS).format(thing=rng.choice(THINGS))
    request = f"{rng.choice(FORMS)} {character} who {event} {rng.choice(PLACES)}."
    return " ".join([request, *rng.sample(WISHES, rng.randint(0, 2))])
