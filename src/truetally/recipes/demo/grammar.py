"""English-German sentence pairs, generated from a small grammar.

The sentences are grammatical, if seldom sensible, and cannot be translated word by word. German
puts the finite verb second in a main clause and last in a subordinate one, and sends participles
and infinitives to the end. Articles and adjectives agree in gender, number and case.

    Today the old dog has found a key.       Heute hat der alte Hund einen Schlüssel gefunden.
"""

import random
from dataclasses import dataclass
from typing import NamedTuple

NOMINATIVE, ACCUSATIVE, DATIVE = range(3)


def _table(rows: str) -> list[list[str]]:
    return [row.split() for row in rows.split(",")]


# English singular and plural, gender, German singular and plural.
BEINGS = _table("""
    man men m Mann Männer, woman women f Frau Frauen, child children n Kind Kinder,
    dog dogs m Hund Hunde, cat cats f Katze Katzen, horse horses n Pferd Pferde,
    teacher teachers m Lehrer Lehrer, sister sisters f Schwester Schwestern,
    girl girls n Mädchen Mädchen, bird birds m Vogel Vögel, aunt aunts f Tante Tanten,
    sheep sheep n Schaf Schafe, king kings m König Könige, queen queens f Königin Königinnen,
    baker bakers m Bäcker Bäcker, mouse mice f Maus Mäuse, friend friends m Freund Freunde,
    brother brothers m Bruder Brüder, daughter daughters f Tochter Töchter,
    fox foxes m Fuchs Füchse, goat goats f Ziege Ziegen, guest guests m Gast Gäste""")
THINGS = _table("""
    book books n Buch Bücher, key keys m Schlüssel Schlüssel, lamp lamps f Lampe Lampen,
    table tables m Tisch Tische, flower flowers f Blume Blumen, picture pictures n Bild Bilder,
    letter letters m Brief Briefe, bottle bottles f Flasche Flaschen, boat boats n Boot Boote,
    chair chairs m Stuhl Stühle, bag bags f Tasche Taschen, shirt shirts n Hemd Hemden,
    hat hats m Hut Hüte, clock clocks f Uhr Uhren, knife knives n Messer Messer,
    basket baskets m Korb Körbe, cup cups f Tasse Tassen, glass glasses n Glas Gläser""")
# Infinitive, third person singular and participle, in English and then in German.
VERBS = _table("""
    see sees seen sehen sieht gesehen, find finds found finden findet gefunden,
    buy buys bought kaufen kauft gekauft, paint paints painted malen malt gemalt,
    carry carries carried tragen trägt getragen, wash washes washed waschen wäscht gewaschen,
    need needs needed brauchen braucht gebraucht, take takes taken nehmen nimmt genommen,
    hide hides hidden verstecken versteckt versteckt, fetch fetches fetched holen holt geholt,
    forget forgets forgotten vergessen vergisst vergessen, hold holds held halten hält gehalten,
    lose loses lost verlieren verliert verloren, sell sells sold verkaufen verkauft verkauft""")
# English singular and plural, German singular and plural.
PERFECT = ["has", "have", "hat", "haben"]
MODALS = _table("can can kann können, must must muss müssen, will will wird werden")
ADJECTIVES = _table("""
    old alt, small klein, big groß, beautiful schön, new neu, red rot, green grün, heavy schwer,
    white weiß, black schwarz, good gut, famous berühmt, strange seltsam, grey grau""")
ADVERBS = _table("today heute, now jetzt, sometimes manchmal, perhaps vielleicht, here hier")
CONJUNCTIONS = _table("because weil, although obwohl, if wenn, while während, before bevor")
POSSESSIVES = _table("my mein, your dein, his sein, our unser")
PREPOSITIONS = {
    ("with", "mit"): DATIVE,
    ("for", "für"): ACCUSATIVE,
    ("without", "ohne"): ACCUSATIVE,
}

# By gender ("p" for the plural), then by case.
DEFINITE = {
    "m": ("der", "den", "dem"),
    "f": ("die", "die", "der"),
    "n": ("das", "das", "dem"),
    "p": ("die", "die", "den"),
}
EIN_ENDINGS = {
    "m": ("", "en", "em"),
    "f": ("e", "e", "er"),
    "n": ("", "", "em"),
    "p": ("e", "e", "en"),
}
WEAK_ENDINGS = {
    "m": ("e", "en", "en"),
    "f": ("e", "e", "en"),
    "n": ("e", "e", "en"),
    "p": ("en", "en", "en"),
}
# After an article that has no ending, the adjective shows the gender.
STRONG_ENDINGS = {"m": "er", "n": "es"}


class Phrase(NamedTuple):
    english: str
    german: str


@dataclass(frozen=True)
class Clause:
    """An English clause, and the parts that German puts in different orders."""

    english: str
    subject: str
    finite_verb: str
    rest: str

    @property
    def verb_second(self) -> str:
        return f"{self.subject} {self.finite_verb} {self.rest}"

    @property
    def verb_first(self) -> str:
        return f"{self.finite_verb} {self.subject} {self.rest}"

    @property
    def verb_last(self) -> str:
        return f"{self.subject} {self.rest} {self.finite_verb}"


def generate(count: int, seed: int) -> list[Phrase]:
    """`count` sentence pairs, no two with the same English side."""
    rng = random.Random(seed)
    sentences: dict[str, Phrase] = {}
    while len(sentences) < count:
        sentence = Phrase(*(f"{text[0].upper()}{text[1:]}." for text in _sentence(rng)))
        sentences[sentence.english] = sentence
    return list(sentences.values())


def _sentence(rng: random.Random) -> Phrase:
    main, shape = _clause(rng), rng.random()
    if shape < 0.35:
        return Phrase(main.english, main.verb_second)
    if shape < 0.6:
        english, german = rng.choice(ADVERBS)
        return Phrase(f"{english} {main.english}", f"{german} {main.verb_first}")
    english, german = rng.choice(CONJUNCTIONS)
    other = _clause(rng)
    english, german = f"{english} {other.english}", f"{german} {other.verb_last}"
    if shape < 0.8:
        return Phrase(f"{main.english} {english}", f"{main.verb_second}, {german}")
    return Phrase(f"{english}, {main.english}", f"{german}, {main.verb_first}")


def _clause(rng: random.Random) -> Clause:
    subject, plural = _noun_phrase(rng, BEINGS, NOMINATIVE)
    (english, german), _ = _noun_phrase(rng, BEINGS + THINGS, ACCUSATIVE)
    if rng.random() < 0.3:
        (preposition, german_preposition), case = rng.choice(list(PREPOSITIONS.items()))
        companion, _ = _noun_phrase(rng, BEINGS, case)
        english += f" {preposition} {companion.english}"
        german += f" {german_preposition} {companion.german}"

    see, sees, seen, sehen, sieht, gesehen = rng.choice(VERBS)
    tense = rng.choice(["present", "perfect", "modal"])
    if tense == "present":
        finite = [sees, see, sieht, sehen]
    elif tense == "perfect":
        finite, english, german = PERFECT, f"{seen} {english}", f"{german} {gesehen}"
    else:
        finite, english, german = rng.choice(MODALS), f"{see} {english}", f"{german} {sehen}"
    verb = Phrase(*finite[plural::2])
    return Clause(
        f"{subject.english} {verb.english} {english}", subject.german, verb.german, german
    )


def _noun_phrase(rng: random.Random, nouns: list[list[str]], case: int) -> tuple[Phrase, bool]:
    """A noun with its article and adjectives, and whether it is plural."""
    english, english_plural, gender, german, german_plural = rng.choice(nouns)
    if plural := rng.random() < 0.3:
        english, gender, german = english_plural, "p", german_plural
        if case == DATIVE and not german.endswith("n"):
            german += "n"

    ending = WEAK_ENDINGS[gender][case]
    if rng.random() < 0.5:
        article, german_article = "the", DEFINITE[gender][case]
    else:
        indefinite = not plural and rng.random() < 0.5
        article, stem = ("a", "ein") if indefinite else rng.choice(POSSESSIVES)
        german_article = stem + EIN_ENDINGS[gender][case]
        if german_article == stem:
            ending = STRONG_ENDINGS[gender]

    for adjective, german_adjective in rng.sample(ADJECTIVES, rng.choice([0, 0, 0, 1, 1, 2])):
        english, german = f"{adjective} {english}", f"{german_adjective}{ending} {german}"
    if article == "a" and english[0] in "aeiou":
        article = "an"
    return Phrase(f"{article} {english}", f"{german_article} {german}"), plural
