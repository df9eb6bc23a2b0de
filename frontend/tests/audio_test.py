"""Recordings in the formats that users have."""

import wave

import av
import numpy as np
import pytest

from ptekit.exir_ext.errors import UsageError
from ptekit.frontend.sources.inputs.audio import read_mono

RATE = 16_000


def tone(rate):
    return (np.sin(np.arange(rate) * (2 * np.pi * 440 / rate)) / 2).astype(np.float32)


def write(path, codec, rate, gains):
    """Writes a second of a tone, with each channel's own gain."""
    layout = {1: "mono", 2: "stereo", 6: "5.1"}[len(gains)]
    samples = np.outer(tone(rate), np.float32(gains)).reshape(1, -1)
    frame = av.AudioFrame.from_ndarray(samples, format="flt", layout=layout)
    frame.sample_rate = rate
    with av.open(path, "w") as container:
        stream = container.add_stream(codec, rate, layout=layout)
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return path


def assert_is_the_tone(samples):
    """Compares the frequency and the amplitude of the samples' middle, since a codec may delay the tone."""
    amplitudes = np.abs(np.fft.rfft(samples[4000:12_000])) / 4000
    assert 2 * amplitudes.argmax() == 440
    assert amplitudes.max() == pytest.approx(0.5, rel=0.06)


@pytest.mark.parametrize(
    ("suffix", "codec", "rate", "gains"),
    [
        ("m4a", "aac", 44_100, [1.5, 0.5]),
        ("mp3", "libmp3lame", 22_050, [1, 1]),
        ("flac", "flac", 96_000, [1.5, 0.5] * 3),
        ("ogg", "libopus", 48_000, [1]),
        ("wav", "pcm_mulaw", 8000, [1]),
        ("wav", "pcm_u8", 11_025, [1]),
        ("wav", "pcm_s24le", 44_100, [1.5, 0.5]),
    ],
)
def test_any_format_gives_the_same_sound(suffix, codec, rate, gains, tmp_path):
    # The name of a file need not say what it holds.
    path = write(tmp_path / f"tone.{suffix}", codec, rate, gains).rename(tmp_path / "voice: 1.dat")
    samples = read_mono(path, RATE)
    assert len(samples) == pytest.approx(RATE, rel=0.05)
    assert_is_the_tone(samples)


def test_a_recording_at_the_models_rate_is_exact(tmp_path):
    assert np.array_equal(read_mono(write(tmp_path / "a.wav", "pcm_f32le", RATE, [1]), RATE), tone(RATE))


def test_joined_recordings_may_differ_in_rate(tmp_path):
    parts = [
        write(tmp_path / "a.aac", "aac", *settings).read_bytes()
        for settings in [(44_100, [1, 1]), (24_000, [1])]
    ]
    (path := tmp_path / "both.aac").write_bytes(b"".join(parts))
    samples = read_mono(path, RATE)
    assert_is_the_tone(samples[:RATE])
    assert_is_the_tone(samples[-RATE:])


def test_a_playlist_opens_no_other_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "other.wav", "pcm_s16le", RATE, [1])
    (path := tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile other.wav\n")
    with pytest.raises(UsageError, match="as a recording"):
        read_mono(path, RATE)


def test_what_is_no_recording_is_named(tmp_path):
    (tmp_path / "text.wav").write_text("no sound here")
    (tmp_path / "empty.mp3").touch()
    with wave.open(str(tmp_path / "short.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
    write(tmp_path / "nan.wav", "pcm_f32le", RATE, [np.nan])
    causes = {
        "text.wav": "as a recording",
        "empty.mp3": "as a recording",
        "short.wav": "holds no sound",
        "nan.wav": "NaN",
        "absent.wav": "there is no file",
    }
    for name, cause in causes.items():
        with pytest.raises(UsageError, match=cause):
            read_mono(tmp_path / name, RATE)
