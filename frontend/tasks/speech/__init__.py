"""What `automatic-speech-recognition` needs for Whisper and for CTC models."""
