"""The published datasets that are recognized, described by the structure that their authors document."""

from sharpscape.tasks.datasets.manifests.published import PublishedDataset


def _assign_codes(names: str, first: int = 0, digit_count: int = 1) -> dict[str, str]:
    return {f"{code:0{digit_count}}": name for code, name in enumerate(names.split(), first)}


_ESC50_CLASSES = _assign_codes(
    """
    dog rooster pig cow frog cat hen insects sheep crow
    rain sea_waves crackling_fire crickets chirping_birds water_drops wind pouring_water toilet_flush
    thunderstorm crying_baby sneezing clapping breathing coughing footsteps laughing brushing_teeth snoring
    drinking_sipping door_wood_knock mouse_click keyboard_typing door_wood_creaks can_opening washing_machine
    vacuum_cleaner clock_alarm clock_tick glass_breaking
    helicopter chainsaw siren car_horn engine train church_bells airplane fireworks hand_saw
    """
)
_URBANSOUND8K_CLASSES = _assign_codes(
    """
    air_conditioner car_horn children_playing dog_bark drilling engine_idling gun_shot jackhammer siren
    street_music
    """
)
_RAVDESS_CLASSES = _assign_codes("neutral calm happy sad angry fearful disgust surprised", 1, digit_count=2)
_CREMA_D_CLASSES = {
    "ANG": "anger",
    "DIS": "disgust",
    "FEA": "fear",
    "HAP": "happy",
    "NEU": "neutral",
    "SAD": "sad",
}
_TAU_SCENES = (
    "airport|bus|metro|metro_station|park|public_square|shopping_mall|street_pedestrian|street_traffic|tram"
)

TAU = PublishedDataset(
    name="TAU Urban Acoustic Scenes",
    description="the scene is the class, the device the domain and the location the group",
    stem_regex=rf"(?P<label>{_TAU_SCENES})-(?P<group>(?P<city>[a-z]+)-\d+)(?:-\d+)+-(?P<domain>[a-z]\d*)",
    other_tables_regex=r"(^|/)(meta\.csv|evaluation_setup/[^/]+)$",
)

PUBLISHED_DATASETS = (
    TAU,
    PublishedDataset(
        name="ESC-10",  # and the first release of ESC-50, which has the same structure
        description="the directory is the class and the source recording the group",
        stem_regex=r"(?P<fold>[1-5])-(?P<group>\d+)-(?P<take>[A-Z])",
    ),
    PublishedDataset(
        name="ESC-50",
        description="the category is the class and the source recording the group",
        stem_regex=r"(?P<fold>[1-5])-(?P<group>\d+)-(?P<take>[A-Z])-(?P<label>[1-4]?\d)",
        class_names=_ESC50_CLASSES,
        directory_regex=r"fold\d",
        table_name="esc50.csv",
        other_tables_regex=r"esc50-human\.xlsx$",
    ),
    PublishedDataset(
        name="UrbanSound8K",
        description="the sound is the class and the source recording the group",
        stem_regex=r"(?P<group>\d+)-(?P<label>\d)-\d+-\d+",
        class_names=_URBANSOUND8K_CLASSES,
        directory_regex=r"fold(?P<fold>\d+)",
        confirming_regex="|".join([r"fold\d+", *_URBANSOUND8K_CLASSES.values()]),  # not 2024-3-15-1.wav
        table_name="urbansound8k.csv",
        table_columns={"path": "slice_file_name"},
    ),
    PublishedDataset(
        name="Speech Commands",
        description="the word is the class and the speaker the group",
        stem_regex=r"(?P<group>[^_]+)_nohash_\d+",
        excluded_regex=r"(^|/)_background_noise_/",
        list_names={"valid": "validation_list.txt", "test": "testing_list.txt"},
    ),
    PublishedDataset(
        name="Free Spoken Digit Dataset",
        description="the digit is the class and the speaker the domain",
        stem_regex=r"(?P<label>\d)_(?P<domain>george|jackson|lucas|nicolas|theo|yweweler)_(?P<index>\d+)",
        test_stem_regex=r".*_[0-4]",
    ),
    PublishedDataset(
        name="RAVDESS",
        description="the emotion is the class and the actor the group",
        stem_regex=(
            r"03-(?P<channel>0[12])-(?P<label>0[1-8])-(?P<intensity>0[12])-(?P<statement>0[12])-0[12]"
            r"-(?P<group>\d\d)"
        ),
        class_names=_RAVDESS_CLASSES,
        directory_regex=r"Actor_\d\d",
        excluded_regex=r"(^|/)0[12](-\d\d){6}\.mp4$",  # the videos of the same performances
    ),
    PublishedDataset(
        name="CREMA-D",
        description="the acted emotion is the class and the actor the group",
        # One published file, 1040_ITH_SAD_X.wav, has X for XX.
        stem_regex=(
            rf"(?P<group>\d{{4}})_(?P<sentence>[A-Z]{{3}})_(?P<label>{'|'.join(_CREMA_D_CLASSES)})"
            r"_(?P<level>LO|MD|HI|XX?)"
        ),
        class_names=_CREMA_D_CLASSES,
        directory_regex=r"Audio(WAV|MP3)",
        other_tables_regex=r"(SentenceFilenames|VideoDemographics|finished\w+|processedResults/\w+)\.csv$",
    ),
)
