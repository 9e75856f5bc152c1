"""Print varied prompts to train a draft on, one a line: `python benchmarks/draft_prompts.py 1500`.

None shares its wording with held_out_prompts.txt.
"""

import argparse
import random
import re

# A choice may name further choices in braces. `prompt` is where it starts.
CHOICES = {
    "prompt": """{learn}|{learn}|{learn}|{learn}|{fact}|{fact}|{advice}|{advice}|{advice}|{create}|{create}|
        {letter}|{code}|{code}|{code}|{maths}|{edit}|{chat}""",
    "learn": """What is {topic}?|Explain {topic} in simple terms.|Tell me about {topic}.|
        Why does {topic} matter?|Describe {topic} to {reader}.|Give me {few} facts about {topic}.|
        Write a paragraph about {topic}.|What do people often get wrong about {topic}?|
        Can you give me an overview of {topic}?|How has {topic} changed the world?|How do {things} work?|
        What are the pros and cons of {things}?|List {few} uses of {things}.|Who invented {things}, and how?|
        What is the difference between {pair}?|Compare {pair}.|Write {few} quiz questions on {topic}.|
        Outline an essay on {topic}.|I am studying {topic}. What are the key ideas?""",
    "fact": """Who was {person}?|What is {person} known for?|Write a short biography of {person}.|
        What should I see in {place}?|Plan a trip of {few} days to {place}.|What is the food like in {place}?|
        Describe the climate and geography of {place}.|Give a brief history of {place}.|
        Where does the {animal} live, and what does it eat?|How does the {animal} survive in the wild?|
        What does the word "{word}" mean? Use it in a sentence.""",
    "advice": """How do I {task}?|What is the best way to {task}?|Give me {few} tips to {task}.|
        I want to {task}. Where should I start?|Make a step-by-step plan to {task}.|
        What mistakes should I avoid when I {task}?|My {relative} wants to {task}. Any advice?|
        Give me a recipe for {dish}.|How do I make {dish}?|What does it take to become {job}?|
        Suggest {few} gifts for my {relative}, who is {job}.|Describe a typical day for {job}.""",
    "create": """Write a story about {job} who {plot}.|Tell me a tale of a {animal} that {plot}.|
        Write a poem about {scene}.|Describe {scene} in vivid detail.|
        Write a dialogue between {job} and {job}.|Write the opening of a {genre} novel set in {place}.|
        Give me {few} ideas for a {genre} film.|Write an advertisement for {business}.|
        Suggest {few} names for {business}.|Write a review of {business}.|
        Pretend that you are {person}, and introduce yourself.""",
    "letter": """Write an email to my {recipient} to {purpose}.|Write a cover letter for a job as {job}.|
        Draft a {tone} message to {name} to {purpose}.|Write a birthday speech for my {relative} {name}.|
        Help me write a {tone} letter to {purpose}.""",
    "code": """Write a Python function to {program}.|How do I {program} in {language}?|
        Show me {language} code to {program}.|Write a Python program to {program}, and explain it.|
        Explain {concept} with an example.|When should a programmer use {concept}?|
        Write a SQL query to find the {query}.|Implement a {structure} class in {language}.""",
    "maths": """What is {number} times {few}? Show your work.|Solve for x: {small}x + {number} = {number}.|
        {name} has {number} {goods} and buys {small} more. How many are there now?|
        A shop sells {goods} at ${small} each. What do {small} cost?|What is {small}0% of {number}?|
        Find the area of a rectangle with sides {small} and {number}.|Is {number} a prime number? Why?|
        What is the average of {number}, {number} and {small}?""",
    "edit": """Make this more {tone}: "{sentence}"|Continue this text: {sentence}|
        Summarize: {sentence} {sentence} {sentence}|Is this positive or negative, and why? "{sentence}"|
        Expand this into a paragraph: {sentence}|Write a reply to this: "{sentence}\"""",
    "chat": """Hi! I'm {name}, and I work as {job}. What can you help me with?|
        I feel {mood} today. What can I do?|Do you think that {claim}?|Argue that {claim}.|
        Some say that {claim}. Give both sides.|My {relative} seems {mood}. How can I help?""",
    "topic": """photosynthesis|gravity|evolution|DNA|the immune system|climate change|the water cycle|
        plate tectonics|the solar system|black holes|quantum mechanics|relativity|electricity|magnetism|
        the periodic table|cell division|the human brain|digestion|genetics|biodiversity|renewable energy|
        ocean pollution|recycling|the Big Bang|thermodynamics|calculus|probability|geometry|statistics|
        the Roman Empire|ancient Egypt|the Renaissance|the Industrial Revolution|the Cold War|World War II|
        the Silk Road|the civil rights movement|the Middle Ages|colonialism|the space race|democracy|
        capitalism|human rights|international trade|supply and demand|the stock market|taxation|banking|
        marketing|project management|leadership|entrepreneurship|stoicism|Buddhism|ethics|free will|
        Greek mythology|psychology|memory|meditation|nutrition|diabetes|mental health|public health|jazz|
        classical music|impressionism|photography|architecture|poetry|cinema|theatre|linguistics|journalism|
        machine learning|artificial intelligence|cloud computing|cybersecurity|the internet|blockchain|
        social media|open source software|data privacy|robotics|football|the Olympic Games|basketball|
        agriculture|urban planning|education|immigration|copyright law|globalization|archaeology|astronomy""",
    "things": """electric cars|solar panels|airplanes|batteries|smartphones|computers|antibiotics|telescopes|
        nuclear reactors|credit cards|search engines|satellites|refrigerators|3D printers|wind turbines|
        cameras|trains|microwave ovens|video games|drones|databases|elections|libraries|neural networks""",
    "pair": """cats and dogs|weather and climate|stocks and bonds|Python and Java|tea and coffee|
        RAM and storage|mass and weight|renting and buying|novels and short stories|TCP and UDP|
        plants and fungi|city life and country life|a law and a theory|running and swimming|Windows and Linux|
        comets and asteroids""",
    "person": """Albert Einstein|Isaac Newton|Charles Darwin|William Shakespeare|Jane Austen|Cleopatra|
        Napoleon|Nelson Mandela|Abraham Lincoln|Leonardo da Vinci|Mozart|Ada Lovelace|Alan Turing|Gandhi|
        Socrates|Frida Kahlo|Galileo|Julius Caesar|Nikola Tesla|Florence Nightingale|Mark Twain|Confucius""",
    "place": """Paris|Japan|Brazil|New York|Egypt|India|Australia|Italy|Canada|London|Mexico|Iceland|Kenya|
        China|Greece|Spain|California|Germany|Thailand|Peru|Scotland|Istanbul|New Zealand|Morocco|Alaska""",
    "animal": """fox|elephant|dolphin|owl|penguin|wolf|rabbit|tiger|turtle|bear|whale|camel|frog|shark|lion|
        cat""",
    "word": """resilient|ambiguous|empathy|irony|pragmatic|nostalgia|hypothesis|integrity|metaphor|frugal""",
    "task": """learn a new language|save money|lose weight|start a small business|write a resume|
        grow tomatoes|train a puppy|manage my time|reduce stress|study for an exam|run a marathon|
        learn the guitar|buy a house|make new friends|speak in public|build a website|clean an oven|
        paint a room|write a novel|quit smoking|invest for retirement|negotiate a salary|plan a wedding|
        take better photos|eat more healthily|work from home|organize a closet|travel cheaply|learn to code|
        lead a team|pay off debt|build muscle|choose a laptop|secure my accounts|teach a child to read|
        move to another city|stop procrastinating|resolve a conflict|start a podcast|go camping|
        care for houseplants|speed up a slow computer""",
    "dish": """pancakes|chicken curry|tomato soup|banana bread|fried rice|lasagna|an omelette|chocolate cake|
        a Greek salad|tacos|grilled salmon|apple pie|a fruit smoothie|pizza dough|mashed potatoes|
        beef stew""",
    "job": """a teacher|a nurse|a detective|a farmer|a pilot|a software engineer|a chef|a lawyer|an artist|
        a scientist|a journalist|a firefighter|an astronaut|a librarian|a musician|an accountant|a sailor""",
    "plot": """finds a hidden door|gets lost in a forest|travels back in time|makes an unlikely friend|
        learns to fly|discovers a secret|saves a village|loses a precious thing|meets a dragon|wins a race""",
    "scene": """the ocean at night|autumn leaves|a busy market|first love|a thunderstorm|an old house|
        friendship|a mountain sunrise|a city in winter|the stars|a summer garden|a desert|growing old|
        a quiet river""",
    "genre": "mystery|fantasy|science fiction|horror|romance|comedy|historical|adventure",
    "business": """a coffee shop|a fitness app|a bookstore|a small hotel|a bakery|a travel agency|a pet store|
        a brand of headphones|an online course|an Italian restaurant|a cleaning service|a board game""",
    "purpose": """ask for a day off|apologize for a delay|schedule a meeting|say thank you|request a refund|
        decline an invitation|ask for feedback|report a problem|announce a new project|
        follow up on an order""",
    "program": """reverse a string|sort a list|find the largest number in an array|compute a factorial|
        read a CSV file|count the words in a text|generate Fibonacci numbers|test whether a number is prime|
        remove duplicates from a list|merge two dictionaries|do a binary search|send an HTTP request|
        parse JSON|convert Celsius to Fahrenheit|sum the even numbers in a list|validate an email address|
        get today's date|multiply two matrices|generate a random password|flatten a nested list|
        write lines to a file|count the vowels in a word|find the greatest common divisor|plot a line chart|
        list the files in a folder""",
    "language": "Python|Python|JavaScript|JavaScript|Java|C++|Go|Rust|C|Bash",
    "concept": """recursion|inheritance|a hash table|a REST API|unit testing|version control|a closure|Docker|
        exception handling|big O notation|a regular expression|multithreading|a list comprehension|
        CSS flexbox""",
    "query": """ten newest orders|average salary in each department|customers with no orders|
        best-selling product""",
    "structure": "stack|queue|linked list|binary tree|bank account|shopping cart|calculator|graph",
    "sentence": """The meeting was moved to Friday because {name} is ill.|
        I waited an hour and my food was cold.|Sales rose by {small} percent last quarter.|
        We drove to the lake and watched the sun go down.|The new phone is fast, but its battery is weak.|
        Researchers found that exercise improves memory.|The council voted to build a park near the school.|
        {name} opened the letter and began to laugh.|Heavy rain closed several roads in {place}.|
        Our team finished the project two weeks early.""",
    "claim": """homework should be banned|money can buy happiness|robots will take our jobs|
        voting should be a duty|cities should ban cars|college is worth its cost|we should colonize Mars|
        zoos are good for animals""",
    "mood": "anxious|bored|lonely|tired|overwhelmed|sad|angry|unmotivated",
    "reader": "a child|a beginner|a high school student|an expert|my grandmother",
    "relative": "mother|father|sister|brother|friend|daughter|son|partner",
    "recipient": "boss|professor|colleague|client|team|neighbor",
    "tone": "formal|friendly|polite|concise|cheerful|professional",
    "name": "Anna|Ben|Carlos|Maya|John|Sarah|Wei|Omar|Emily|David|Priya|Lucas",
    "goods": "apples|books|pencils|tickets|marbles|cookies",
    "few": "3|4|5|three|five|six",
    "small": "|".join(map(str, range(2, 10))),
    "number": "|".join(map(str, range(11, 200))),
}


def expand(text: str, rng: random.Random) -> str:
    return re.sub(
        r"\{(\w+)\}", lambda name: expand(rng.choice(CHOICES[name[1]].split("|")).strip(), rng), text
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, help="at most 10000")
    count = parser.parse_args().count
    rng = random.Random(0)
    if not 0 < count <= 10_000:
        parser.error("the count must be from 1 to 10000")
    prompts: dict[str, None] = {}
    while len(prompts) < count:
        prompts[expand("{prompt}", rng)] = None
    print("\n".join(prompts))


if __name__ == "__main__":
    main()
