"""The small world that the generated sample talks about, in English and in Chinese."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Topic:
    statements: tuple[str, ...]
    """Ways to say a fact. The first is the one that answers a question."""
    questions: tuple[str, ...]
    facts: dict[str, str]
    """What fills `{value}` in a statement, for each `{subject}`."""

    def state(self, subject: str, value: str | None = None, wording: int = 0) -> str:
        return self.statements[wording].format(subject=subject, value=value or self.facts[subject])


@dataclass(frozen=True)
class Language:
    space: str
    """What stands between two sentences."""
    food: Topic
    home: Topic
    other_topics: tuple[Topic, ...]
    story: tuple[tuple[str, ...], ...]
    """A story takes one sentence from each group."""
    story_words: dict[str, list[str]]
    small_talk: dict[str, tuple[str, ...]]
    """Each reply, and what it is the reply to."""

    @property
    def topics(self) -> tuple[Topic, ...]:
        return (self.food, self.home, *self.other_topics)


def pairs(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split(", "))


def words(text: str) -> list[str]:
    return text.split(", ")


ENGLISH = Language(
    space=" ",
    food=Topic(
        ("The {subject} eats {value}.", "The {subject} likes to eat {value}.", "A hungry {subject} looks for {value}."),
        (
            "What does the {subject} eat?",
            "What does a {subject} like to eat?",
            "What food does the {subject} like?",
            "Tell me what the {subject} eats.",
            "What do you feed a {subject}?",
        ),
        pairs(
            "cat=fish, dog=meat, rabbit=carrots, panda=bamboo, monkey=bananas, cow=grass, horse=hay, bear=honey, "
            "frog=insects, squirrel=nuts, chicken=corn, giraffe=leaves"
        ),
    ),
    home=Topic(
        (
            "The {subject} lives {value}.",
            "You can find the {subject} {value}.",
            "The home of the {subject} is {value}.",
        ),
        (
            "Where does the {subject} live?",
            "Where can I find a {subject}?",
            "Where is the home of the {subject}?",
            "Tell me where the {subject} lives.",
            "Where does a {subject} like to live?",
        ),
        pairs(
            "cat=in a house, dog=in a yard, rabbit=in a burrow, panda=in the mountains, monkey=in the jungle, "
            "cow=on a farm, horse=in a stable, bear=in a cave, frog=in a pond, squirrel=in a tree, "
            "chicken=in a coop, giraffe=on the plains"
        ),
    ),
    other_topics=(
        Topic(
            (
                "The capital of {subject} is {value}.",
                "{value} is the capital of {subject}.",
                "{value} is a big city in {subject}.",
            ),
            (
                "What is the capital of {subject}?",
                "Which city is the capital of {subject}?",
                "Tell me the capital of {subject}.",
                "Do you know the capital of {subject}?",
                "Name the capital city of {subject}.",
            ),
            pairs(
                "China=Beijing, France=Paris, Japan=Tokyo, Italy=Rome, Germany=Berlin, Spain=Madrid, Egypt=Cairo, "
                "Russia=Moscow, Canada=Ottawa, Thailand=Bangkok"
            ),
        ),
        Topic(
            ("The color of {subject} is {value}.", "We know that {subject} is {value}."),
            (
                "What color is {subject}?",
                "What is the color of {subject}?",
                "Tell me the color of {subject}.",
                "Do you know the color of {subject}?",
                "Which color does {subject} have?",
            ),
            pairs("snow=white, grass=green, the sky=blue, coal=black, blood=red, milk=white, a lemon=yellow"),
        ),
        Topic(
            ("The opposite of {subject} is {value}.", "If something is {subject}, it is not {value}."),
            (
                "What is the opposite of {subject}?",
                "Which word is the opposite of {subject}?",
                "Tell me the opposite of {subject}.",
                "Do you know the opposite of {subject}?",
                "Give me the opposite of {subject}.",
            ),
            pairs("big=small, small=big, hot=cold, cold=hot, fast=slow, slow=fast, long=short, short=long"),
        ),
    ),
    story=(
        ("One {time}, the {person} went to the {place}.", "The {person} walked to the {place} in the {time}."),
        ("It was a {weather} day.", "The weather was {weather}."),
        ("On the way, the {person} saw a {animal}.", "There the {person} met a little {animal}."),
        ("The {person} gave it some {food}.", "The {animal} was hungry, and ate some {food}."),
        ("They became good friends.", "Then the {person} went home happy.", "They played until it was dark."),
    ),
    story_words={
        "person": words("girl, boy, teacher, farmer, doctor, painter"),
        "place": words("park, river, market, garden, lake, village"),
        "time": words("morning, afternoon, evening"),
        "weather": words("sunny, rainy, windy, warm"),
    },
    small_talk={
        "Hello! Ask me about animals, capitals, colors or opposites.": ("Hello!", "Hi!", "Good morning!", "Hey!"),
        "I am Mindling, a tiny language model.": ("Who are you?", "What is your name?", "What are you?"),
        "I am fine, thank you!": ("How are you?", "How are you today?"),
        "You are welcome!": ("Thank you!", "Thanks!"),
        "Goodbye!": ("Goodbye!", "Bye!", "See you!"),
        "I only know about animals, capitals, colors and opposites.": (
            "What can you do?",
            "What time is it?",
            "Write me a poem.",
            "Why is the sea salty?",
            "How does a computer work?",
            "What is 12 + 30?",
        ),
    },
)

CHINESE = Language(
    space="",
    food=Topic(
        ("{subject}喜欢吃{value}。", "{value}是{subject}的食物。", "{subject}饿了，就去找{value}。"),
        (
            "{subject}吃什么？",
            "{subject}喜欢吃什么？",
            "{subject}的食物是什么？",
            "请问{subject}爱吃什么？",
            "应该给{subject}喂什么？",
        ),
        pairs(
            "猫=鱼, 狗=肉, 兔子=胡萝卜, 熊猫=竹子, 猴子=香蕉, 牛=青草, 马=干草, 熊=蜂蜜, 青蛙=虫子, 松鼠=坚果, "
            "鸡=玉米, 长颈鹿=树叶"
        ),
    ),
    home=Topic(
        ("{subject}住在{value}。", "在{value}能找到{subject}。", "{value}有{subject}的家。"),
        (
            "{subject}住在哪里？",
            "{subject}的家在哪里？",
            "在哪里能找到{subject}？",
            "请问{subject}住在什么地方？",
            "{subject}生活在哪里？",
        ),
        pairs(
            "猫=房子里, 狗=院子里, 兔子=地洞里, 熊猫=山上, 猴子=森林里, 牛=农场里, 马=马棚里, 熊=山洞里, "
            "青蛙=池塘里, 松鼠=树上, 鸡=鸡窝里, 长颈鹿=草原上"
        ),
    ),
    other_topics=(
        Topic(
            ("{subject}的首都是{value}。", "{value}是{subject}的首都。", "{subject}有一座大城市，叫{value}。"),
            (
                "{subject}的首都是哪里？",
                "{subject}的首都是哪个城市？",
                "请问{subject}的首都在哪里？",
                "你知道{subject}的首都吗？",
                "告诉我{subject}的首都。",
            ),
            pairs(
                "中国=北京, 法国=巴黎, 日本=东京, 意大利=罗马, 德国=柏林, 西班牙=马德里, 埃及=开罗, "
                "俄罗斯=莫斯科, 加拿大=渥太华, 泰国=曼谷"
            ),
        ),
        Topic(
            ("{subject}的颜色是{value}。", "{subject}是{value}的。", "我们都知道，{subject}看起来是{value}的。"),
            (
                "{subject}是什么颜色？",
                "{subject}的颜色是什么？",
                "请问{subject}是哪种颜色？",
                "你知道{subject}的颜色吗？",
                "告诉我{subject}的颜色。",
            ),
            pairs("雪=白色, 草=绿色, 天空=蓝色, 煤=黑色, 血=红色, 牛奶=白色, 柠檬=黄色"),
        ),
        Topic(
            ("{subject}的反义词是{value}。", "{subject}和{value}的意思相反。"),
            (
                "{subject}的反义词是什么？",
                "{subject}的反义词是哪个？",
                "请说出{subject}的反义词。",
                "你知道{subject}的反义词吗？",
                "告诉我{subject}的反义词。",
            ),
            pairs("大=小, 小=大, 热=冷, 冷=热, 快=慢, 慢=快, 长=短, 短=长"),
        ),
    ),
    story=(
        ("一天{time}，{person}去了{place}。", "{time}，{person}走到了{place}。"),
        ("那天{weather}。", "外面{weather}。"),
        ("在路上，{person}看见了小{animal}。", "在那里，{person}遇到了小{animal}。"),
        ("{person}给了它一些{food}。", "它饿了，就吃了一些{food}。"),
        ("他们成了好朋友。", "然后，{person}高兴地回家了。", "他们一直玩到天黑。"),
    ),
    story_words={
        "person": words("女孩, 男孩, 老师, 农民, 医生, 画家"),
        "place": words("公园, 河边, 市场, 花园, 湖边, 村子"),
        "time": words("早上, 下午, 傍晚"),
        "weather": words("阳光很好, 下着小雨, 刮着大风, 很暖和"),
    },
    small_talk={
        "你好！你可以问我动物、首都、颜色和反义词。": ("你好！", "您好！", "早上好！", "嗨！"),
        "我是 Mindling，一个很小的语言模型。": ("你是谁？", "你叫什么名字？", "介绍一下你自己。"),
        "我很好，谢谢！": ("你好吗？", "你今天怎么样？"),
        "不客气！": ("谢谢！", "谢谢你！"),
        "再见！": ("再见！", "拜拜！", "明天见！"),
        "我只知道动物、首都、颜色和反义词。": (
            "你会做什么？",
            "现在几点了？",
            "给我写一首诗。",
            "海水为什么是咸的？",
            "电脑是怎么工作的？",
            "12加30等于几？",
        ),
    },
)

LANGUAGES = (ENGLISH, CHINESE)
