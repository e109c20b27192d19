"""The texts that the command line uses when it is given no file."""

SAMPLE_TEXTS = (
    "The night bus stopped outside the bakery, where the ovens were already lit and a radio was playing to an "
    "empty room. Two nurses got off, bought the first loaves of the day, and walked home in opposite directions.",
    "To repair a punctured inner tube, lift one side of the tyre over the rim, pull the tube out, and hold it "
    "under water until bubbles show the hole. Dry the spot well before you put on the glue and the patch.",
    "A glacier moves because ice under great weight behaves like a very stiff liquid. Snow that falls near the "
    "summit is buried, pressed into ice, and carried down the valley over several hundred years.",
    "The committee met on Tuesday and agreed to keep the library open until nine on weekdays. The extra hours "
    "will cost about 14,000 a year, most of which will come from renting out the upstairs hall.",
    '"Did you lock the shed?" she asked. He said that he had, then thought about it, put down his fork, and went '
    "out into the rain with a torch. When he came back he was holding the neighbour's cat.",
    "def count_words(lines):\n    totals = {}\n    for line in lines:\n        for word in line.split():\n"
    "            totals[word] = totals.get(word, 0) + 1\n    return totals",
    "If every number in a list is doubled, the mean and the standard deviation both double, but the variance "
    "grows four times. Adding ten to every number moves the mean and leaves the spread as it was.",
    "Soften an onion in butter, add the rice, and stir until the grains turn clear at the edges. Pour in hot "
    "stock a ladle at a time, and wait for each one to be taken up before you add the next.",
    "The visitors led by two goals at half time and seemed to have the match won. Then the wind changed, their "
    "goalkeeper misjudged a long cross, and the home side scored three times in eleven minutes.",
    "Thank you for your letter about the delayed parcel. It left our warehouse on 3 March but was sent to the "
    "wrong depot. We have posted a replacement today, and you will not be charged for delivery.",
    "Red key, blue door; green key, white door; black key, yellow door. Try them again in the same order: red "
    "key, blue door; green key, white door; black key, yellow door.",
    "Bees that find a good patch of flowers return to the hive and dance on the comb. The angle of the dance "
    "gives the direction relative to the sun, and its length tells the others how far to fly.",
)
