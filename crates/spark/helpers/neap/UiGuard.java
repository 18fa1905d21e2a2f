package neap;

import jakarta.servlet.Filter;
import jakarta.servlet.FilterChain;
import jakarta.servlet.FilterConfig;
import jakarta.servlet.ServletException;
import jakarta.servlet.ServletRequest;
import jakarta.servlet.ServletResponse;
import jakarta.servlet.http.HttpServletRequest;
import jakarta.servlet.http.HttpServletResponse;
import java.io.IOException;
import java.security.MessageDigest;
import java.util.UUID;

/** Lets only Neap's gateway, which has read this JVM's key, into a web UI. */
public final class UiGuard implements Filter {
  static final String KEY = UUID.randomUUID().toString();
  static volatile long lastUsedAt;

  @Override
  public void init(FilterConfig config) {}

  @Override
  public void destroy() {}

  @Override
  public void doFilter(ServletRequest request, ServletResponse response, FilterChain chain)
      throws IOException, ServletException {
    String shown = ((HttpServletRequest) request).getHeader("X-Neap-Key");
    if (shown != null && MessageDigest.isEqual(shown.getBytes("UTF-8"), KEY.getBytes("UTF-8"))) {
      lastUsedAt = System.currentTimeMillis();
      chain.doFilter(request, response);
    } else {
      ((HttpServletResponse) response).sendError(401, "Open this through Neap, with `neap ui`");
    }
  }
}
