"""A shop's help desk: each prompt is a customer's message, to be answered."""

import random

from learning_bench.tasks.words import fake, options

PRODUCTS = options("""espresso machine; road bike; rain jacket; desk lamp; office chair; blender; tent; laptop stand;
    wool rug; baby monitor; electric kettle; guitar; suitcase; router; mattress; hair dryer; drill; bookshelf; camera;
    smart watch; frying pan; printer; stroller; telescope; sewing machine; air purifier; doorbell; keyboard; sofa;
    lawn mower; toaster; backpack; projector; dog bed; aquarium; treadmill; microwave; tablet; wardrobe; speaker;
    vacuum cleaner; sleeping bag; chess set; monitor; rice cooker; scooter; mirror; heater; drone; turntable""")
PROBLEMS = options("""my {item} still has not arrived; the {item} came with a crack down one side;
    you sent the wrong {item}; I was charged twice for the {item}; the {item} stopped working after {n} days;
    two parts of the {item} are missing; the {item} is {color} and not the color I chose; the {item} smells of smoke;
    the courier left my {item} in the rain; I returned the {item} {n} days ago and have had no refund;
    the price of the {item} fell by ${n} just after I paid; my discount code did not apply to the {item};
    the manual for the {item} is in a language I cannot read; the {item} is much smaller than in the photos;
    my {item} went to my old address in {city}; the {item} makes a rattling noise; someone had already opened my {item};
    I ordered the {item} by mistake; my order for the {item} was cancelled without a word;
    I cannot log in to register the {item}; the invoice for the {item} has the wrong name on it;
    tracking says that the {item} was delivered, but it is not here; the warranty on my {item} ends in {n} days;
    the {item} has been out of stock for {n} weeks; a stranger used my account to buy a {item}""")
CIRCUMSTANCES = options("""It is a present for my {relative}.; I need it by {day}.; I move to {city} next week.;
    This is the second time.; I have shopped with you for {n} years.; I waited {n} minutes on the phone.;
    I have photos.; I no longer have the box.; I use it for my work.; My {relative} recommended you.;
    I paid with a gift card.; Nobody answered my last email.; I am away until {day}.; I am on a tight budget.""")
REQUESTS = options("""Can I have my money back?; Please send another.; What should I do?; Can somebody call me?;
    I would take store credit.; How long will this take?; Can I exchange it in a shop?; Who pays for the postage?;
    I want to speak to a manager.; Could you look into it?; Please cancel the order.; Can it be fixed?""")
OPENINGS = options("Hello,; Hi there,; Good morning,; Sorry to bother you, but; Unfortunately; I am upset because; So,")
INSTRUCTIONS = options("""You work in customer support. Write a reply to this message.;
    Answer this customer as our support agent.; Draft the help desk's email in response to this ticket.""")
RELATIVES = options("mother; father; sister; brother; son; daughter; neighbor; niece; grandfather; partner")


def prompt(rng: random.Random) -> str:
    faker = fake(rng)
    sentences = [
        f"{rng.choice(OPENINGS)} {rng.choice(PROBLEMS)}.",
        *rng.sample(CIRCUMSTANCES, rng.randint(0, 2)),
        rng.choice(REQUESTS),
    ]
    message = " ".join(sentences).format(
        item=rng.choice(PRODUCTS),
        n=rng.randint(2, 40),
        color=faker.safe_color_name(),
        city=faker.city(),
        day=faker.day_of_week(),
        relative=rng.choice(RELATIVES),
    )
    return f"{rng.choice(INSTRUCTIONS)}\n\nFrom {faker.name()}: {message}"
