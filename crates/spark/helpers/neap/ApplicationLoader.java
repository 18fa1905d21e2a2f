package neap;

import java.io.IOException;
import java.net.URL;
import java.util.Enumeration;

/** Spark's shared thread pools inherit this during the warm-up, and later find the application's classes by it. */
final class ApplicationLoader extends ClassLoader {
  private final Thread main;
  private volatile ClassLoader latest;

  ApplicationLoader(Thread main) {
    super(null);
    this.main = main;
    this.latest = main.getContextClassLoader();
  }

  private ClassLoader target() {
    ClassLoader loader = main.getContextClassLoader();
    if (loader != null) {
      latest = loader;
    }
    return latest;
  }

  @Override
  protected Class<?> loadClass(String name, boolean resolve) throws ClassNotFoundException {
    return target().loadClass(name);
  }

  @Override
  public URL getResource(String name) {
    return target().getResource(name);
  }

  @Override
  public Enumeration<URL> getResources(String name) throws IOException {
    return target().getResources(name);
  }
}
