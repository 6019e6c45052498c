package ringmerge.hadoop;

import java.io.IOException;
import java.io.InputStream;
import java.net.URL;
import java.nio.file.Files;
import java.nio.file.Path;

/** Loads the JNI library out of the jar, once. */
final class NativeLibrary {
  private static final String FILE = "libringmerge_jni.so";

  private static boolean loaded;

  private NativeLibrary() {}

  /** Locates the library without loading it. Throws if the jar has none for this platform. */
  static URL find() throws DelegateException {
    String platform = System.getProperty("os.name") + "-" + System.getProperty("os.arch");
    URL library = NativeLibrary.class.getResource(platform + "/" + FILE);
    if (library == null) {
      throw new DelegateException("the jar has no native library for " + platform);
    }
    return library;
  }

  static synchronized void load() throws DelegateException {
    if (loaded) {
      return;
    }
    try (InputStream library = find().openStream()) {
      // Only this user can enter the directory, so nobody else can swap the file.
      Path file = Files.createTempDirectory("ringmerge").resolve(FILE).toAbsolutePath();
      try {
        Files.copy(library, file);
        System.load(file.toString());
        loaded = true;
      } finally {
        Files.deleteIfExists(file);
        Files.delete(file.getParent());
      }
    } catch (IOException | UnsatisfiedLinkError e) {
      throw new DelegateException("the native library does not load: " + e);
    }
  }
}
